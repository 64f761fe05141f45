#!/usr/bin/env bash
# Runs pytest with these arguments on 64-bit Arm, in an emulated machine that has no network:
#     sudo tests/arm.sh tests/state/test_threads.py -k bubblewrap
# It needs Debian on x86-64, `make PYTHON=/usr/bin/python3 setup`, and the package qemu-system-arm.
# Emulating only the program would not do: threads.c relies on Linux's `clone` and signal frames.
# The guest has only what tests/state needs. Remove .tools/arm to install it afresh.
set -euo pipefail
cd "$(dirname "$0")/.."
arm=$PWD/.tools/arm root=$PWD/.tools/arm/root
command -v qemu-system-aarch64 > /dev/null || { echo "Run: apt install qemu-system-arm"; exit 1; }

# With a state of its own, apt fetches all that these need, from this machine's Debian mirrors.
unpack_debian() {
    mkdir -p "$arm"/apt/{lists,archives}/partial "$root"/{usr/{bin,sbin,lib},proc,sys,dev,run}
    ln -s usr/{bin,sbin,lib} "$root"
    # shellcheck disable=SC2016 # apt fills these in
    apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' 'Origin: Debian' |
        sort -u > "$arm/apt/sources.list"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o APT::Sandbox::User=root -o Dir::State="$arm/apt" -o Dir::State::status=/dev/null
        -o Dir::Cache="$arm/apt" -o Dir::Etc::SourceList="$arm/apt/sources.list"
        -o Dir::Etc::SourceParts=-)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends base-files bash bubblewrap busybox \
        coreutils dash libc-bin libseccomp2 libstdc++6 linux-image-cloud-arm64 python3
    for package in "$arm"/apt/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
    done
    echo root:x:0:0::/root:/bin/sh > "$root/etc/passwd"
    echo 127.0.0.1 localhost > "$root/etc/hosts"
}

if [[ ! -e $arm/installed ]]; then
    rm -rf "$arm"
    unpack_debian
    .venv/bin/uv --quiet venv --python /usr/bin/python3 "$root/env"
    .venv/bin/uv --quiet pip install --python "$root/env" --python-platform aarch64-manylinux_2_28 \
        --link-mode copy --constraint constraints.txt --requirements pyproject.toml \
        hypothesis numpy pytest pytest-timeout
    # The guest would take minutes over this.
    /usr/bin/python3 -m compileall -qq -s "$root" -p / "$root"/{env/lib,usr/lib/python3*} || :
    touch "$arm/installed"
fi

rm -rf "$root/project" "$arm/disk"
mkdir "$root/project"
{ git ls-files --cached --others --exclude-standard; ls -d kernel_pool/inside/branching/*.so; } |
    tar -c --ignore-failed-read --files-from - | tar -x -C "$root/project"
# Beside busy threads, a cell that takes milliseconds here can take half a minute in the guest.
sed -i 's/^PATIENCE = [0-9]*/PATIENCE = 600/' "$root/project/tests/support.py"
cp -r .venv/lib/*/site-packages/kernel_pool-*.dist-info "$root"/env/lib/*/site-packages
printf '/project/%s\n' . analysis extensions > "$(echo "$root"/env/lib/*/site-packages)/project.pth"
/usr/bin/python3 -m compileall -qq -s "$root" -p / "$root/project" || :

cat > "$root/init" << END
#!/bin/bash
export PATH=/env/bin:/usr/bin:/usr/sbin HOME=/root LANG=C.UTF-8
busybox mount -t proc proc /proc
busybox mount -t sysfs sysfs /sys
busybox mount -t cgroup2 cgroup2 /sys/fs/cgroup
busybox mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/pts /dev/shm
busybox mount -t devpts devpts /dev/pts
busybox mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
busybox ip link set lo up
ldconfig
echo "\$(uname -srvm), \$(getconf GNU_LIBC_VERSION), \$(python --version)"
cd /project
python -m pytest --timeout 1800 ${*@Q} < /dev/null
echo "pytest's status: \$?"
busybox poweroff -f
END
chmod +x "$root/init"
mke2fs -q -t ext4 -d "$root" "$arm/disk" 4G > /dev/null

# The cloud kernel has NVMe and ext4 built in, so it needs no initial RAM disk.
qemu-system-aarch64 -machine virt -cpu max,pauth-impdef=on -m 2G -nic none -no-reboot \
    -display none -monitor none -serial stdio -kernel "$root"/boot/vmlinuz-* \
    -drive file=.tools/arm/disk,format=raw,if=none,id=disk,cache=unsafe -device nvme,drive=disk,serial=1 \
    -append 'root=/dev/nvme0n1 rootwait rw init=/init panic=-1 quiet' < /dev/null | tee "$arm/log"
status=$(sed -n "s/^pytest's status: \([0-9]*\).*/\1/p" "$arm/log")
exit "${status:-1}"
