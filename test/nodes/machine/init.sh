#!/bin/bash
# init.sh NUMBER CGROUP...
#
# The first process of a machine. Its cgroups are the roots of all that it sees.
set -euo pipefail
number=$1 cgroups=("${@:2}")

[ $$ = 1 ] || { echo "this must be the first process of a machine" >&2; exit 1; }

mount_cgroups_v1() {
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  for cgroup in "${cgroups[@]}"; do
    local hierarchy=${cgroup#/sys/fs/cgroup/}
    hierarchy=${hierarchy%%/*}
    mkdir "/sys/fs/cgroup/$hierarchy"
    mount -t cgroup -o "${hierarchy/#systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$hierarchy"
    for controller in ${hierarchy//,/ }; do
      [ "$controller" = "$hierarchy" ] || ln -s "$hierarchy" "/sys/fs/cgroup/$controller"
    done
  done
}

mount_cgroups_v2() {
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # A cgroup that passes controllers on to its children can hold no process.
  mkdir /sys/fs/cgroup/init
  echo 0 >/sys/fs/cgroup/init/cgroup.procs
  for controller in $(</sys/fs/cgroup/cgroup.controllers); do
    echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
  done
}

if [ ${#cgroups[@]} = 1 ]; then mount_cgroups_v2; else mount_cgroups_v1; fi

sed "s/NUMBER/$number/" /boot/pods.conflist >/etc/cni/net.d/pods.conflist
containerd --config /boot/containerd.toml &>/var/log/containerd.log &
containerd=$!
until ctr version &>/dev/null; do
  kill -0 $containerd
  sleep 0.1
done
for image in /assets/*.tar; do ctr --namespace k8s.io images import "$image"; done

/assets/kubelet --config /boot/kubelet.yaml --kubeconfig /credentials/kubeconfig \
  --node-ip "10.200.0.1$number" --max-open-files "$(ulimit -Hn)" -v 2 &>/var/log/kubelet.log &

# Waiting also reaps orphans. The machine goes down with its kubelet.
wait $!
