#!/bin/bash
# assemble.sh NAME NUMBER DIR ASSETS CGROUP...
#
# Gives a machine its cgroups, its network card and its disk, then boots it.
# DIR holds its credentials and gets its logs; ASSETS holds kubelet and the images.
set -euo pipefail
name=$1 number=$2 dir=$3 assets=$4 cgroups=("${@:5}")
here=$(dirname "$(readlink -f "$0")")
root=$dir/root

[ $$ = 1 ] || { echo "this must be the first process of new namespaces" >&2; exit 1; }

join_cgroups() {
  for cgroup in "${cgroups[@]}"; do echo 0 >"$cgroup/cgroup.procs"; done
}

plug_in() {
  local switch=/proc/1/ns/net # This /proc is still the tests', and they are its first process.
  hostname "$name"
  ip link add eth0 type veth peer name "$name" netns $switch
  nsenter --net=$switch ip link set "$name" master switch up
  nsenter --net=$switch ip route replace "10.244.$number.0/24" via "10.200.0.1$number"
  ip link set lo up
  ip link set eth0 up
  ip address add "10.200.0.1$number/24" dev eth0
  ip route add 10.96.0.0/16 via 10.200.0.1
  for other in 1 2 3; do
    [ "$other" = "$number" ] || ip route add "10.244.$other.0/24" via "10.200.0.1$other"
  done
  echo 1 >/proc/sys/net/ipv4/ip_forward
}

read_only() {
  mount --bind "$1" "$2"
  mount -o remount,bind,ro "$2"
}

# The disk is memory, so that it goes with the machine. Programs are the host's.
make_disk() {
  mount -t tmpfs -o mode=755,size=4g tmpfs "$root"
  cd "$root"
  mkdir -p assets boot credentials dev etc/cni/net.d old proc run sys tmp usr var/lib var/log
  ln -s usr/bin usr/sbin usr/lib usr/lib64 .
  ln -s /run var/run
  read_only /usr usr
  read_only "$here" boot
  read_only "$assets" assets
  read_only "$dir/credentials" credentials
  mount --bind "$dir/log" var/log
  if [ -d "$dir/volumes" ]; then # Benchmarks keep them on the host's disk.
    mkdir var/lib/testdriver
    mount --bind "$dir/volumes" var/lib/testdriver
  fi
  cp -a /etc/alternatives /etc/ld.so.cache etc/
  cp -L /etc/os-release etc/
  echo root:x:0:0::/:/bin/sh >etc/passwd
  echo root:x:0: >etc/group
  echo "127.0.0.1 localhost $name" >etc/hosts
  tr -d - </proc/sys/kernel/random/uuid >etc/machine-id
  touch etc/resolv.conf
  mount -t proc proc proc
  mount -t sysfs -o ro sysfs sys
}

# Privileged pods get every device, so the host's disks must not be among them.
make_devices() {
  mount -t tmpfs -o mode=755,size=64m tmpfs dev
  mkdir dev/pts dev/shm
  cp -a /dev/{null,zero,full,random,urandom,tty} dev/
  mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
  ln -s pts/ptmx dev/ptmx
  ln -s /proc/self/fd dev/fd
  ln -s null dev/kmsg
  mknod dev/loop-control c 10 237
  for n in {0..63}; do
    [ -e "/sys/block/loop$n/loop" ] || mknod "dev/loop$n" b 7 "$n" # One that is in use is someone else's.
  done
  stat --format %Hd:%Ld . dev >"$dir/filesystems" # So that the loop devices on them can be found.
}

# Only the settings of its own network are the machine's to change.
protect_kernel() {
  mount --bind proc/sys/net proc/sys/net
  mount --rbind proc/sys proc/sys
  mount -o remount,bind,ro proc/sys
  [ ! -e proc/sysrq-trigger ] || read_only /dev/null proc/sysrq-trigger
}

# Kubelet insists on these host-wide settings. Show it files that say what it wants.
mask_sysctls() {
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    local file
    file=$(mktemp -p run)
    echo "${setting#*=}" >"$file"
    read_only "$file" "proc/sys/${setting%=*}"
  done
}

join_cgroups
plug_in
make_disk
make_devices
protect_kernel
mask_sysctls
pivot_root . old
cd /
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/ TMPDIR=/tmp
umount --lazy /old
mount --make-rshared / # For the driver's mounts. It has no peer outside the machine.
exec unshare --cgroup bash /boot/init.sh "$number" "${cgroups[@]}"
