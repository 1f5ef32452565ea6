#!/bin/sh
# The first process of the real node, in namespaces of its own. It must change nothing on the host, so whatever the
# kubelet would write outside the node's folder is covered up or made read-only first.
set -eu
cd "$1"

mount --bind run /run
mount --bind var/lib /var/lib
mount --bind var/log /var/log
mount -t overlay -o "lowerdir=/etc,upperdir=$1/etc,workdir=$1/etc.work" none /etc

mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net  # stays writable, for these are the node's own
mount -o remount,bind,ro /proc/sys
for file in $(cd proc/sys && find . -type f); do
  mount --bind "proc/sys/$file" "/proc/sys/$file"
done

if [ -n "$HIERARCHIES" ]; then  # mounted afresh, each shows only the node's part
  umount --recursive /sys/fs/cgroup
  mount -t tmpfs none /sys/fs/cgroup
  for controllers in $HIERARCHIES; do
    mount --mkdir -t cgroup -o "$controllers" none "/sys/fs/cgroup/$controllers"
  done
else
  findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET | xargs -n1 mount -o remount,bind,ro
fi
mount --make-rshared /
hostname "$NODE_NAME"

containerd --config /etc/containerd/config.toml &
for archive in $(find images -type l); do
  until ctr --namespace k8s.io images import "$archive"; do sleep 0.2; done
  rm "$archive"
done
# The kubelet exits if containerd does not answer yet, and counts on being started again, as by systemd.
until kubelet --config kubelet.json --kubeconfig "$KUBECONFIG" --node-ip "$NODE_ADDRESS" --node-labels "$NODE_LABELS"; do
  sleep 1
done
