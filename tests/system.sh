#!/usr/bin/env bash
# Installs the programs that the tests need: bubblewrap, Docker, gVisor, Chromium, ShellCheck, Git
# LFS, and OpenMP for LightGBM.
set -euo pipefail

missing=()
for pair in bwrap:bubblewrap dockerd:docker.io runsc:runsc chromium:chromium \
    shellcheck:shellcheck git-lfs:git-lfs /usr/bin/python3:python3; do
    PATH=$PATH:/usr/sbin command -v "${pair%:*}" > /dev/null || missing+=("${pair#*:}")
done
PATH=$PATH:/usr/sbin ldconfig -p | grep libgomp.so.1 > /dev/null || missing+=(libgomp1)
if ((${#missing[@]})) && command -v apt-get > /dev/null; then
    as_root=()
    [[ $EUID == 0 ]] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}" > /dev/null
fi
