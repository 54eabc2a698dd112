#!/bin/sh
# Runs a command with a network that is only loopback, and with its own process ids.
# When the command ends, the kernel ends whatever it started.
set -eu
if [ "${1:-}" != --inside ]; then
    exec unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc "$0" --inside "$@"
fi
shift
ip link set lo up
mkdir -p build/ndif-run
echo "nameserver 127.0.0.1" > build/ndif-run/resolv.conf
printf '127.0.0.1 localhost %s\n' "$(uname -n)" > build/ndif-run/hosts
mount --bind build/ndif-run/resolv.conf /etc/resolv.conf
mount --bind build/ndif-run/hosts /etc/hosts
export NDIF_HOST=http://127.0.0.1:8001 HF_HUB_OFFLINE=1 NO_PROXY='*' no_proxy='*'
exec "$@"
