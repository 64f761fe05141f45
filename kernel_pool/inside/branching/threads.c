/* Stops a process's threads, copies the process, and starts the threads again in the copy.
 *
 * Each thread is stopped in a signal handler, where Linux has saved its registers on its stack. The
 * copy has those stacks, so a new thread there only has to return from that handler.
 *
 * A stopped thread may hold any lock, so neither Python nor libc can run meanwhile. This file makes
 * its own system calls, and the supervisor does the thinking: `obey` makes the calls that it sends.
 * `holding.py` loads this file, and `held.py` is the supervisor's side.
 */

#include <asm/errno.h>
#include <asm/sigcontext.h>
#include <asm/siginfo.h>
#include <asm/signal.h>
#include <asm/ucontext.h>
#include <asm/unistd.h>
#include <linux/elf.h>
#include <linux/fcntl.h>
#include <linux/futex.h>
#include <linux/mman.h>
#include <linux/prctl.h>
#include <linux/sched.h>
#include <linux/time_types.h>
#include <linux/uio.h>
#include <stdbool.h>

#define EXPORTED __attribute__((visibility("default")))
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)

enum {
    STOP_SIGNAL = 33, /* glibc's own, which it lets no thread block */
    MAX_THREADS = 4096,
    MAX_LIBRARIES = 8192,
    FORMER_IDS = 32768,
    PATIENCE_MS = 5000,
    SOON_MS = 10, /* a wait for Python's global lock times out sooner than this */
    REALTIME = 0,
    MONOTONIC = 1,
    ABSOLUTE = 1,
    HAS_RESTORER = 0x4000000,
};

/* What differs between processors. */

typedef struct ucontext context;
static long system_call(long number, long a, long b, long c, long d, long e, long f);
#define SYS(...) SYS_(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define SYS_(name, a, b, c, d, e, f, ...) \
    system_call(__NR_##name, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

/* `clone` for a thread, which calls stack[0](stack[1]). That function must not return. */
long start_thread(long flags, void **stack, int *new_id, int *cleared_at_exit, void *locals);
/* Return from the signal handler whose frame this is. */
_Noreturn void return_from_signal(void *frame);

#if defined(__x86_64__)
#define COUNTER(saved) (saved)->uc_mcontext.rip
#define STACK(saved) (saved)->uc_mcontext.rsp
#define RESULT(saved) (saved)->uc_mcontext.rax
#define THIRD_ARGUMENT(saved) (saved)->uc_mcontext.rdx
#define FRAME(info, saved) (saved)
#define BEFORE_CALL(number, first) (number) /* what the result's register held */
#define FORK(flags, id) SYS(clone, flags, 0, 0, id)
enum { CALL_SIZE = 2, RSEQ_SIGNATURE = 0x53053053, GLOB_DAT = 6, JUMP_SLOT = 7 };

__asm__(".text\n.hidden start_thread, return_from_signal, restorer\n"
        "start_thread: mov %rcx, %r10; mov $56, %eax; syscall; test %rax, %rax; jz 1f; ret\n"
        "1: pop %rax; pop %rdi; call *%rax\n"
        "return_from_signal: mov %rdi, %rsp\n"
        "restorer: mov $15, %rax; syscall\n");

static long system_call(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

static char *thread_locals(void) {
    char *pointer;
    __asm__ volatile("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
}
#elif defined(__aarch64__)
#define COUNTER(saved) (saved)->uc_mcontext.pc
#define STACK(saved) (saved)->uc_mcontext.sp
#define RESULT(saved) (saved)->uc_mcontext.regs[0]
#define THIRD_ARGUMENT(saved) (saved)->uc_mcontext.regs[2]
#define FRAME(info, saved) (info)
#define BEFORE_CALL(number, first) (first)
#define FORK(flags, id) SYS(clone, flags, 0, 0, 0, id)
enum { CALL_SIZE = 4, RSEQ_SIGNATURE = 0xd428bc00, GLOB_DAT = 1025, JUMP_SLOT = 1026 };

__asm__(".text\n.balign 4\n.hidden start_thread, return_from_signal, restorer\n"
        "start_thread: mov x5, x3; mov x3, x4; mov x4, x5; mov x8, 220; svc 0; cbz x0, 1f; ret\n"
        "1: ldp x1, x0, [sp], 16; blr x1\n"
        "return_from_signal: mov sp, x0\n"
        "restorer: mov x8, 139; svc 0\n");

static long system_call(long number, long a, long b, long c, long d, long e, long f) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
}

static char *thread_locals(void) {
    char *pointer;
    __asm__ volatile("mrs %0, tpidr_el0" : "=r"(pointer));
    return pointer;
}
#endif
void restorer(void);

/* The threads. */

enum state { ASKED, STOPPING, STOPPED, GONE };

struct thread {
    int id, new_id, state;
    bool is_idle;
    struct {
        long number, arguments[6], stack, counter;
    } call; /* the system call that it was in just before the signal; `number` is -1 if none */
    void *frame, *robust_locks;
    char *locals, name[16];
    long robust_size, cpus_size, cpus[16];
    _Alignas(16) void *first_stack[64]; /* for its first steps in a copy */
};

/* Where glibc keeps two things, from a thread's locals. `rseq` is 0 if it has none. */
static struct {
    long id, rseq;
} offsets;
static struct thread threads[MAX_THREADS], self;
static int count, arrivals, departures, released;

struct action {
    void (*handler)(int, siginfo_t *, void *);
    unsigned long flags;
    void (*restorer)(void);
    unsigned long blocked;
};
static struct action glibc_action;

static long milliseconds(const struct __kernel_timespec *time) {
    return time->tv_sec * 1000 + time->tv_nsec / 1000000;
}

static long now(int clock) {
    struct __kernel_timespec time;
    SYS(clock_gettime, clock, &time);
    return milliseconds(&time);
}

static void raise_count(int *counter) {
    __atomic_add_fetch(counter, 1, __ATOMIC_SEQ_CST);
    SYS(futex, counter, FUTEX_WAKE_PRIVATE, MAX_THREADS);
}

static void wait_for_count(int *counter, int wanted) {
    for (int seen; (seen = LOAD(*counter)) < wanted;) SYS(futex, counter, FUTEX_WAIT_PRIVATE, seen);
}

static void describe(struct thread *thread) {
    thread->locals = thread_locals();
    SYS(get_robust_list, 0, &thread->robust_locks, &thread->robust_size);
    SYS(prctl, PR_GET_NAME, thread->name);
    thread->cpus_size = SYS(sched_getaffinity, 0, sizeof thread->cpus, thread->cpus);
}

/* Whether the call waits for work, and not for a moment in the middle of some. */
static bool waits_for_work(long number, const long *arguments) {
    switch (number) {
    case __NR_futex:
        if ((arguments[1] & FUTEX_CMD_MASK) == FUTEX_WAIT) return (int)arguments[2] != 2; /* a mutex */
        int clock = arguments[1] & FUTEX_CLOCK_REALTIME ? REALTIME : MONOTONIC;
        return (arguments[1] & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET &&
               (!arguments[3] || milliseconds((void *)arguments[3]) > now(clock) + SOON_MS);
    case __NR_clock_nanosleep:
        return arguments[1] & ABSOLUTE; /* Python's sleep, and not C's between two tries */
#ifdef __x86_64__
    case __NR_poll: case __NR_select: case __NR_epoll_wait: case __NR_pause:
#endif
    case __NR_ppoll: case __NR_pselect6: case __NR_epoll_pwait: case __NR_read: case __NR_recvfrom:
    case __NR_recvmsg: case __NR_accept: case __NR_accept4: case __NR_wait4: case __NR_waitid:
    case __NR_rt_sigtimedwait: case __NR_rt_sigsuspend:
        return true;
    }
    return false;
}

/* A signal ends a sleep early, and C's `sleep` does not go back to it. So send the thread back. */
static void resume_sleep(struct thread *thread, context *saved) {
    long number = thread->call.number, *arguments = thread->call.arguments;
    bool is_pause = number == __NR_rt_sigsuspend;
#ifdef __x86_64__
    is_pause |= number == __NR_pause;
#else /* there is no such call, so `pause` polls nothing for ever */
    is_pause |= number == __NR_ppoll && !arguments[1] && !arguments[2];
#endif
    if (number == __NR_clock_nanosleep && arguments[3] && !(arguments[1] & ABSOLUTE))
        THIRD_ARGUMENT(saved) = arguments[3]; /* the time that is left */
    if (number == __NR_clock_nanosleep || number == __NR_nanosleep || is_pause) {
        COUNTER(saved) -= CALL_SIZE;
        RESULT(saved) = BEFORE_CALL(number, arguments[0]);
    }
}

static void on_signal(int number, siginfo_t *info, void *saved_registers) {
    context *saved = saved_registers;
    struct thread *thread = info->si_ptr;
    if (info->si_code != SI_QUEUE) {
        if (glibc_action.flags & SA_SIGINFO) glibc_action.handler(number, info, saved);
        return;
    }
    int asked = ASKED; /* unless the signal comes after we have given up on it */
    if (thread->id != SYS(gettid) ||
        !__atomic_compare_exchange_n(&thread->state, &asked, STOPPING, false, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST))
        return;
    long behind = thread->call.counter - COUNTER(saved);
    bool is_in_call = thread->call.number >= 0 && thread->call.stack == (long)STACK(saved) &&
                      (behind == 0 || behind == CALL_SIZE);
    thread->is_idle = is_in_call && waits_for_work(thread->call.number, thread->call.arguments);
    if (is_in_call && behind == 0 && (long)RESULT(saved) == -EINTR) resume_sleep(thread, saved);
    thread->frame = FRAME(info, saved);
    describe(thread);
    STORE(thread->state, STOPPED);
    raise_count(&arrivals);
    wait_for_count(&released, 1);
    raise_count(&departures);
}

/* The handler stays afterwards, since a signal that a thread had blocked may come at any time. */
static void handle_signal(void) {
    unsigned long flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK | HAS_RESTORER;
    struct action ours = {on_signal, flags, restorer, ~0UL}, before;
    SYS(rt_sigaction, STOP_SIGNAL, &ours, &before, sizeof ours.blocked);
    if (before.handler != on_signal) glibc_action = before;
}

static long parse(char **text) {
    long value = 0, base = (*text)[0] == '0' && (*text)[1] == 'x' ? 16 : 10;
    for (*text += base == 16 ? 2 : 0; **text > ' '; ++*text)
        value = value * base + (**text <= '9' ? **text - '0' : **text - 'a' + 10);
    ++*text;
    return value;
}

static void note_call(struct thread *thread, long tasks, char *name) {
    char text[256], *rest = text;
    long folder = SYS(openat, tasks, name, O_PATH), file = SYS(openat, folder, "syscall", O_RDONLY);
    long size = SYS(read, file, text, sizeof text - 1);
    SYS(close, file);
    SYS(close, folder);
    thread->call.number = -1;
    if (size <= 0 || text[0] < '0' || text[0] > '9') return;
    text[size] = 0;
    thread->call.number = parse(&rest);
    for (int n = 0; n < 6; n++) thread->call.arguments[n] = parse(&rest);
    thread->call.stack = parse(&rest);
    thread->call.counter = parse(&rest);
}

static bool is_asked(int id) {
    for (int n = 0; n < count; n++)
        if (threads[n].id == id) return true;
    return false;
}

static long ask_to_stop(long tasks, char *name) {
    static siginfo_t info;
    char *digits = name;
    int id = name[0] == '.' ? self.id : parse(&digits);
    if (id == self.id || is_asked(id)) return 0;
    if (count == MAX_THREADS) return -E2BIG;
    if (!count) handle_signal();
    struct thread *thread = &threads[count++];
    thread->id = id;
    note_call(thread, tasks, name);
    STORE(thread->state, ASKED);
    info.si_signo = STOP_SIGNAL, info.si_code = SI_QUEUE, info.si_ptr = thread;
    long error = SYS(rt_tgsigqueueinfo, self.id, id, STOP_SIGNAL, &info);
    return error == -ESRCH ? 0 : error;
}

static long ask_all_to_stop(void) {
    static _Alignas(8) char entries[8192];
    long tasks = SYS(openat, AT_FDCWD, "/proc/self/task", O_RDONLY), error = tasks < 0 ? tasks : 0;
    for (long size; !error && (size = SYS(getdents64, tasks, entries, sizeof entries));) {
        error = size < 0 ? size : 0;
        for (long at = 0; !error && at < size; at += *(unsigned short *)(entries + at + 16))
            error = ask_to_stop(tasks, entries + at + 19);
    }
    SYS(close, tasks);
    return error;
}

static long wait_until_stopped(struct thread *thread, long deadline) {
    for (;;) {
        static const struct __kernel_timespec moment = {0, 1000000};
        int seen = LOAD(arrivals);
        if (LOAD(thread->state) == STOPPED) return 0;
        if (SYS(tgkill, self.id, thread->id, 0) == -ESRCH) return STORE(thread->state, GONE), 0;
        if (now(MONOTONIC) > deadline) return -ETIMEDOUT;
        SYS(futex, &arrivals, FUTEX_WAIT_PRIVATE, seen, &moment);
    }
}

/* Returns the number of other threads, or an error. */
static long stop_threads(void) {
    long deadline = now(MONOTONIC) + PATIENCE_MS, error = 0, stopped = 0;
    count = arrivals = departures = released = 0;
    /* A thread may start another before it stops, so look again until a listing has no new one. */
    for (int waited = 0; !error && !(error = ask_all_to_stop()) && waited < count;)
        while (!error && waited < count) error = wait_until_stopped(&threads[waited++], deadline);
    for (int n = 0; n < count; n++) stopped += threads[n].state == STOPPED;
    return error ? error : stopped;
}

static void release_threads(void) {
    int stopped = 0;
    for (int n = 0; n < count; n++) {
        int asked = ASKED;
        __atomic_compare_exchange_n(&threads[n].state, &asked, GONE, false, __ATOMIC_SEQ_CST,
                                    __ATOMIC_SEQ_CST);
        stopped += LOAD(threads[n].state) != GONE;
    }
    raise_count(&released);
    wait_for_count(&departures, stopped);
}

/* A recursive or error-checking mutex, or a write lock, holds its owner's id and opens for no other.
 * Nothing lists the locks that a thread holds. So libraries call glibc's lock functions through the
 * ones here, which correct a lock when they find a former id of the calling thread in it. */

static struct {
    int id;
    char *locals;
} former[FORMER_IDS];

static void note_former_id(int id, char *locals) {
    former[id % FORMER_IDS].id = id, former[id % FORMER_IDS].locals = locals;
}

static void correct_owner(int *owner) {
    unsigned id = LOAD(*owner);
    char *locals = thread_locals();
    int own = *(int *)(locals + offsets.id);
    if (id == own || former[id % FORMER_IDS].id != id || former[id % FORMER_IDS].locals != locals) return;
    if (SYS(tgkill, SYS(getpid), id, 0) == -ESRCH) STORE(*owner, own); /* or a new thread has that id */
}

/* The places and kinds are glibc's. A lock that processes share is still the original's. */
static void correct_mutex(int *mutex) {
    enum { OWNER = 2, KIND = 4, RECURSIVE = 1, ERROR_CHECKING = 2 };
    unsigned char kind = mutex[KIND];
    if (kind == RECURSIVE || kind == ERROR_CHECKING) correct_owner(&mutex[OWNER]);
}

static void correct_rwlock(int *lock) {
    enum { WRITER = 6, IS_SHARED = 7 };
    if (!lock[IS_SHARED]) correct_owner(&lock[WRITER]);
}

typedef int lock_function(int *a, int *b, long c, long d);
#define LOCK_FUNCTIONS(EACH) \
    EACH(mutex_lock, correct_mutex(a)) EACH(mutex_trylock, correct_mutex(a)) \
    EACH(mutex_timedlock, correct_mutex(a)) EACH(mutex_clocklock, correct_mutex(a)) \
    EACH(mutex_unlock, correct_mutex(a)) EACH(rwlock_unlock, correct_rwlock(a)) \
    EACH(cond_wait, correct_mutex(b)) EACH(cond_timedwait, correct_mutex(b)) \
    EACH(cond_clockwait, correct_mutex(b))
#define DEFINE(name, correct) \
    static lock_function *real_##name; \
    static int name(int *a, int *b, long c, long d) { return correct, real_##name(a, b, c, d); }
#define LIST(name, correct) {"pthread_" #name, &real_##name, name},
LOCK_FUNCTIONS(DEFINE)
static const struct detour {
    const char *name;
    lock_function **real, *ours;
} detours[] = {LOCK_FUNCTIONS(LIST){0}};

struct library { /* the loader's link_map */
    unsigned long base;
    char *name;
    Elf64_Dyn *dynamic;
    struct library *next;
};
static struct { /* the loader's r_debug */
    int version;
    struct library *first;
    long breakpoint;
    int is_changing;
} *loader;
static long page_size;

/* Call this once, with `dlsym`. */
EXPORTED void kpool_set_up(void *(*find)(void *library, const char *name), long page) {
    for (const struct detour *each = detours; each->name; each++) *each->real = find(0, each->name);
    loader = find(0, "_r_debug"), page_size = page;
}

static void overwrite(lock_function **slot, lock_function *value) {
    long page = (long)slot & -page_size;
    bool is_read_only = SYS(rt_sigpending, slot, sizeof *slot) == -EFAULT; /* any call that writes */
    if (is_read_only && SYS(mprotect, page, page_size, PROT_READ | PROT_WRITE)) return;
    *slot = value;
    if (is_read_only) SYS(mprotect, page, page_size, PROT_READ);
}

static unsigned long dynamic_value(struct library *library, long tag) {
    for (Elf64_Dyn *each = library->dynamic; each && each->d_tag; each++)
        if (each->d_tag == tag) return each->d_un.d_val;
    return 0;
}

static void redirect_table(struct library *library, long table_tag, long size_tag, long first) {
    unsigned long at = dynamic_value(library, table_tag);
    Elf64_Rela *table = (void *)(at < library->base ? at + library->base : at);
    for (long n = first, size = dynamic_value(library, size_tag) / sizeof *table; n < size; n++) {
        int type = ELF64_R_TYPE(table[n].r_info);
        lock_function **slot = (void *)(library->base + table[n].r_offset);
        if ((type != GLOB_DAT && type != JUMP_SLOT) || !*slot) continue;
        for (const struct detour *each = detours; each->name; each++)
            if (*slot == *each->real) overwrite(slot, each->ours);
    }
}

/* Change the imports of each library that is new since the last time. The threads must be stopped. */
static void redirect_locks(void) {
    static Elf64_Dyn *done[MAX_LIBRARIES];
    struct library *each = loader && !loader->is_changing ? loader->first : 0;
    for (int n = 0; each && n < MAX_LIBRARIES; n++, each = each->next) {
        if (done[n] == each->dynamic) continue;
        done[n] = each->dynamic;
        redirect_table(each, DT_JMPREL, DT_PLTRELSZ, 0);
        redirect_table(each, DT_RELA, DT_RELASZ, dynamic_value(each, DT_RELACOUNT));
    }
}

static _Noreturn void revive(struct thread *thread) {
    SYS(set_robust_list, thread->robust_locks, thread->robust_size);
    SYS(prctl, PR_SET_NAME, thread->name);
    SYS(sched_setaffinity, 0, thread->cpus_size, thread->cpus);
    if (offsets.rseq) SYS(rseq, thread->locals + offsets.rseq, 32, 0, RSEQ_SIGNATURE);
    void *frame = thread->frame;
    wait_for_count(&released, 1);
    raise_count(&departures);
    return_from_signal(frame);
}

/* In a copy. The threads then wait for `release_threads`. */
static long start_threads(void) {
    long flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM |
                 CLONE_SETTLS | CLONE_CHILD_CLEARTID;
    for (struct thread *thread = threads; thread < threads + count; thread++) {
        if (thread->state != STOPPED) continue;
        int *id_in_glibc = (int *)(thread->locals + offsets.id);
        void **stack = &thread->first_stack[62];
        stack[0] = revive, stack[1] = thread;
        long id = start_thread(flags, stack, 0, id_in_glibc, thread->locals);
        if (id < 0) return id;
        thread->new_id = id;
        note_former_id(*id_in_glibc, thread->locals);
        /* A thread that is at work may be past `correct_owner`, or hold one of glibc's own locks.
         * So it keeps its old id in glibc's record, until a copy finds it idle. */
        if (thread->is_idle) *id_in_glibc = id;
    }
    return 0;
}

/* Before Python 3.12, asyncio notes the process id beside each thread's running loop, and forgets
 * the loop if the id changes. No Python code could correct that before the thread saw it. */

#define FROM_PYTHON __attribute__((weak, visibility("default")))
FROM_PYTHON void *PyInterpreterState_Main(void);
FROM_PYTHON void *PyInterpreterState_ThreadHead(void *interpreter);
FROM_PYTHON void *PyThreadState_Next(void *thread);
FROM_PYTHON void *_PyThreadState_GetDict(void *thread);
FROM_PYTHON void *PyDict_GetItemString(void *dictionary, const char *key);

static int *noted_ids[MAX_THREADS], noted_count;

static void find_noted_ids(long offset) {
    noted_count = 0;
    void *thread = offset ? PyInterpreterState_ThreadHead(PyInterpreterState_Main()) : 0;
    for (; thread && noted_count < MAX_THREADS; thread = PyThreadState_Next(thread)) {
        void *values = _PyThreadState_GetDict(thread);
        char *note = values ? PyDict_GetItemString(values, "__asyncio_running_event_loop__") : 0;
        if (note && *(int *)(note + offset) == self.id) noted_ids[noted_count++] = (int *)(note + offset);
    }
}

/* The supervisor's orders. `holding.py` has the same numbers and layouts. */

enum { LEND = -1, COPY = -2, START = -3, GO = -4 };
#define PASSED (-__LONG_MAX__ - 1) /* stands for the descriptor that came with the order */

static struct {
    long call, arguments[6];
    char name[16], data[65536];
} order;
static bool is_copy;

struct message { /* libc's msghdr, and room for one descriptor */
    long name[2];
    struct iovec *parts;
    long part_count;
    void *extra;
    long extra_size, flags;
    struct {
        long size;
        int level, type, fd;
    } rights;
};
enum { RIGHTS_SIZE = 20, SOCKET_LEVEL = 1, RIGHTS = 1, NO_SIGNAL = 0x4000 };

static void reply(long control, long result, int fd) {
    long words[2] = {result, (long)order.data};
    struct iovec part = {words, sizeof words};
    struct message message = {{0, 0}, &part, 1, &message.rights, fd < 0 ? 0 : sizeof message.rights,
                              0, {RIGHTS_SIZE, SOCKET_LEVEL, RIGHTS, fd}};
    SYS(sendmsg, control, &message, NO_SIGNAL);
}

/* Read the next order. Returns the descriptor that came with it, or -1. */
static int receive(long control, bool *has_ended) {
    struct iovec part = {&order, sizeof order};
    struct message message = {{0, 0}, &part, 1, &message.rights, sizeof message.rights, 0, {0, 0, 0, -1}};
    long size;
    do size = SYS(recvmsg, control, &message, 0);
    while (size == -EINTR);
    *has_ended = size <= 0;
    return message.rights.fd;
}

/* Returns in both processes, with the result for the supervisor. The copy is its child too. */
static long copy(long control, int new_control) {
    if (new_control < 0) return -EMFILE;
    int *id_in_glibc = (int *)(self.locals + offsets.id);
    long id = FORK(CLONE_PARENT | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | SIGCHLD, id_in_glibc);
    if (id) return id;
    is_copy = true;
    note_former_id(self.new_id, self.locals);
    self.new_id = SYS(getpid);
    SYS(setsid);
    SYS(set_robust_list, self.robust_locks, self.robust_size);
    SYS(dup3, new_control, control, O_CLOEXEC);
    for (int n = 0; n < noted_count; n++) *noted_ids[n] = self.new_id;
    return self.new_id;
}

/* Returns the data of the order GO, or nothing if the supervisor hangs up. */
static const char *obey(long control) {
    for (bool has_ended;;) {
        int passed = receive(control, &has_ended), lent = -1;
        if (has_ended && is_copy) SYS(exit_group, 0);
        if (has_ended) return "";
        if (order.call == GO) return order.data;
        long *with = order.arguments, result;
        for (int n = 0; n < 6; n++) with[n] = with[n] == PASSED ? passed : with[n];
        if (order.call == LEND) {
            result = SYS(fcntl, with[0], F_GETFD);
            lent = result < 0 ? -1 : with[0];
        } else if (order.call == COPY) {
            result = copy(control, passed);
        } else if (order.call == START) {
            result = is_copy ? start_threads() : 0;
        } else {
            result = system_call(order.call, with[0], with[1], with[2], with[3], with[4], with[5]);
        }
        if (passed >= 0) SYS(close, passed);
        reply(control, result, lent);
    }
}

/* Stop the other threads, and obey the supervisor on the socket `control` until it lets go.
 *
 * The caller must be the main thread, and hold Python's global lock. `id_in_glibc` is where glibc
 * keeps its id. The offsets are of a thread's restartable sequence and of asyncio's note, or 0.
 */
EXPORTED const char *kpool_hold(long control, char *id_in_glibc, long rseq_offset, long note_offset) {
    unsigned long all = ~0UL, blocked;
    SYS(rt_sigprocmask, SIG_SETMASK, &all, &blocked, sizeof all);
    self.id = self.new_id = SYS(getpid);
    describe(&self);
    offsets.id = id_in_glibc - self.locals, offsets.rseq = rseq_offset;
    is_copy = false;
    find_noted_ids(note_offset);
    long stopped = stop_threads();
    reply(control, stopped, -1);
    if (stopped >= 0) redirect_locks();
    const char *outcome = obey(control);
    release_threads();
    SYS(rt_sigprocmask, SIG_SETMASK, &blocked, 0, sizeof all);
    return outcome;
}

/* In a copy, the id of the thread that had this one in the original. */
EXPORTED int kpool_new_id(int id) {
    for (int n = 0; n < count; n++)
        if (threads[n].id == id && threads[n].state == STOPPED) return threads[n].new_id;
    return id == self.id ? self.new_id : id;
}
