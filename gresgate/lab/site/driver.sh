#!/bin/sh
# A hook of the runtime class nvidia, which runs in a container's root before it starts. It shows what a driver, and a
# machine that has just booted, would show under /proc, where runc itself mounts nothing.
set -eu
for name in devices driver sys/kernel/random/boot_id; do
  mount --no-canonicalize --bind "$1/proc/$name" "proc/$name"
done
