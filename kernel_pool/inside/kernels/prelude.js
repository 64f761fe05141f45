// Run in Deno before the first cell, as `(prelude)(socket)`.
//
// Deno's kernel sends console output late, sometimes under the next cell, and loses it on exit.
// Here text goes straight to descriptors 1 and 2, and messages go to the relay over `socket` and
// wait for its answer, so everything arrives at once and in order.
(socket) => {
  const internal = Deno[Deno.internal];
  const libc = Deno.dlopen("libc.so.6", {
    dup2: { parameters: ["i32", "i32"], result: "i32" },
    fcntl: { parameters: ["i32", "i32", "i32"], result: "i32" },
    read: { parameters: ["i32", "buffer", "usize"], result: "isize" },
    write: { parameters: ["i32", "buffer", "usize"], result: "isize" },
  }).symbols;
  const [F_GETFL, O_RDONLY, O_WRONLY] = [3, 0, 1];
  const encoder = new TextEncoder();
  const { stringify } = JSON;

  function write(fd, text) {
    let bytes = encoder.encode(text);
    for (let failures = 0; bytes.length && failures < 1e6;) {
      const written = Number(libc.write(fd, bytes, BigInt(bytes.length)));
      if (written < 0) failures++;
      else bytes = bytes.subarray(written);
    }
  }

  // `Deno.stdout`, `process.stdout` and what children inherit lead to pipes whose contents the
  // kernel throws away. Make the copies of their writing ends the real streams. The originals,
  // next to the reading ends, take only the marks that `Deno.test` writes for itself.
  const { fstatSync, readdirSync, readlinkSync } = process.getBuiltinModule("node:fs");
  for (const real of [1, 2]) {
    const pipe = `pipe:[${fstatSync(real).ino}]`;
    const isEnd = (fd, mode) =>
      (libc.fcntl(fd, F_GETFL, 0) & 3) === mode && readlinkSync(`/proc/self/fd/${fd}`) === pipe;
    for (const fd of readdirSync("/proc/self/fd").map(Number)) {
      if (isEnd(fd, O_WRONLY) && !isEnd(fd - 1, O_RDONLY)) libc.dup2(real, fd);
    }
  }

  const direct = new internal.Console((text, level) => write(level > 1 ? 2 : 1, text));
  for (const name of Object.keys(direct)) {
    if (typeof direct[name] === "function") console[name] = direct[name];
  }

  function tell(type, content, { metadata = {}, buffers = [] } = {}) {
    const encoded = buffers.map((buffer) => new Uint8Array(buffer).toBase64());
    write(socket, `\x1e${stringify({ type, content, metadata, buffers: encoded })}\n`);
    libc.read(socket, new Uint8Array(1), 1n);
    return Promise.resolve();
  }

  // Reads descriptors, not properties, so that no getter of the user's runs.
  function isPlain(value, budget, depth = 0) {
    budget.left -= typeof value === "string" ? value.length : 2;
    if (budget.left < 0 || depth > 32) return false;
    if (value === null || ["string", "boolean"].includes(typeof value)) return true;
    if (typeof value !== "object") return Number.isFinite(value);
    const prototypes = [Array.prototype, Object.prototype, null];
    if (!prototypes.includes(Object.getPrototypeOf(value))) return false;
    if (Array.isArray(value) && value.length > budget.left) return false;
    return Object.keys(value).every((key) =>
      isPlain(Object.getOwnPropertyDescriptor(value, key).value, budget, depth + 1)
    );
  }

  const { formatInner, broadcastResult } = internal.jupyter;
  Deno.jupyter.broadcast = tell;
  Deno.jupyter.display = async (object, { raw = false, update = false, display_id } = {}) =>
    tell(update ? "update_display_data" : "display_data", {
      data: await formatInner(object, raw),
      metadata: {},
      transient: display_id ? { display_id } : {},
    });
  internal.jupyter.broadcastResult = async (execution_count, result) => {
    if (result === undefined) return;
    // As in `main()`: a rejection is reported only after a turn of the event loop.
    if (result instanceof Promise) await new Promise((resume) => setTimeout(resume));
    let data;
    try {
      data = await Deno.jupyter.format(result);
    } catch {
      return broadcastResult(execution_count, result);
    }
    if (isPlain(result, { left: 250_000 })) tell("value", result);
    tell("execute_result", { execution_count, data, metadata: {} });
  };

  // `name` is identifiers and dots. An indirect eval sees what cells have declared.
  internal.jupyter.describe = (id, name) => {
    let text = "";
    try {
      const value = (0, eval)(name);
      text = typeof value === "function" ? String(value) : Deno.inspect(value);
    } catch { /* it is not defined */ }
    tell("description", { id, text: text.slice(0, 10_000) });
  };

  const ask = prompt;
  globalThis.prompt = (...parts) => {
    const answer = ask(...parts);
    return answer === "\x04" ? null : answer;
  };

  // The relay interrupts by a message. A front end that signals every process would end Deno.
  Deno.addSignalListener("SIGINT", () => {});

  // Without a listener, a timer that throws stalls the cell that is awaiting.
  for (const name of ["error", "unhandledrejection"]) {
    addEventListener(name, (event) => {
      event.preventDefault();
      const error = event.error ?? event.reason;
      const known = error instanceof Error;
      tell("error", {
        ename: known ? String(error.name) : "Error",
        evalue: known ? String(error.message) : Deno.inspect(error),
        traceback: `Uncaught ${known ? error.stack : Deno.inspect(error)}`.split("\n"),
      });
    });
  }
}
