#!/usr/bin/env bash
# Runs a command beside a private Docker engine that has gVisor, and then removes the engine.
# The command finds it at TEST_DOCKER_HOST. No other engine on this machine is touched.
set -euo pipefail
PATH=$PATH:/usr/sbin
as_root=()
[[ $EUID == 0 ]] || as_root=(sudo)

folder=$(mktemp --directory /tmp/engine.XXXXXX) # short, for the sockets in it
chmod 755 "$folder"
cgroup=kpool-test-${folder##*.}
cat > "$folder/daemon.json" <<JSON
{
  "runtimes": {"runsc": {"path": "$(command -v runsc)", "runtimeArgs": ["--network=none"]}},
  "exec-opts": ["native.cgroupdriver=cgroupfs"]
}
JSON

touch "$folder/log"

stop() {
    "${as_root[@]}" kill "$(cat "$folder/pid")" 2> /dev/null || :
    wait
    "${as_root[@]}" find /sys/fs/cgroup -depth -type d -path "*/$cgroup*" -delete 2> /dev/null || :
    "${as_root[@]}" umount --quiet "$folder/exec/netns/default" 2> /dev/null || :
    "${as_root[@]}" rm -rf --one-file-system "$folder"
}
trap stop EXIT

# The cgroup's name is relative, so that it stays beneath ours. The group is that of the ordinary
# user whom root also runs the guarantees as.
"${as_root[@]}" dockerd --config-file "$folder/daemon.json" --host "unix://$folder/socket" \
    --group "$(getent group "$((EUID == 0 ? 65534 : $(id -g)))" | cut -d: -f1)" \
    --data-root "$folder/data" --exec-root "$folder/exec" --pidfile "$folder/pid" \
    --bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \
    --cgroup-parent="$cgroup" > "$folder/log" 2>&1 &

for _ in {1..600}; do
    grep --quiet 'API listen on' "$folder/log" && break
    kill -0 $! 2> /dev/null || break
    sleep 0.1
done
if ! grep --quiet 'API listen on' "$folder/log"; then
    echo "The private Docker engine did not start:" >&2
    tail "$folder/log" >&2
    exit 1
fi
TEST_DOCKER_HOST=unix://$folder/socket "$@"
