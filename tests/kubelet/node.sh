#!/bin/sh
# The first process of a node with a real kubelet, in mount and PID namespaces of its own. It must change nothing
# on the host, so whatever the kubelet would write outside its folder is covered up or made read-only first.
set -eu
cd "$1"

mount -t tmpfs none /run
mount --bind var/lib /var/lib
mount --bind var/log /var/log
mount --bind -o ro /proc/sys /proc/sys
for file in $(cd proc/sys && find . -type f); do
  mount --bind "proc/sys/$file" "/proc/sys/$file"
done
findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET | xargs -n1 mount -o remount,bind,ro
mount --make-rshared /

containerd --config etc/containerd/config.toml &
until ctr --namespace k8s.io images import image.tar; do sleep 0.1; done
kubelet --config kubelet.json --kubeconfig kubelet.kubeconfig --root-dir "$1/kubelet" \
  --hostname-override "$2" --node-ip "$3" --node-labels "$4" &
wait
