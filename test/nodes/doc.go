// Package nodes tests the image and the chart under real kubelets, with pods
// that write and read data. As root, on Linux:
//
//	go test -tags nodes -count=1 -timeout 40m ./test/nodes
//
// It needs helm on the PATH and, on Debian, these packages:
//
//	buildah busybox-static containerd containernetworking-plugins iproute2 iptables rsync runc
//
// Each test has a control plane and two or three machines of its own. A machine is a
// set of namespaces around containerd and kubelet. There is no route out, no
// daemon or registry is used, and no setting of the host is changed. Block volumes
// take some of its loop devices for a while.
// Each machine is held to 5 GiB of memory, its disk included, and to 4,096 processes.
// The host needs 12 GiB. It may have cgroup v1, or v2 with the cpu, memory and pids controllers.
//
// The tests themselves serve the cluster's Services and DNS. There is no
// node lifecycle controller, so a dead node stays Ready and nothing but the
// product steers pods away from it.
package nodes
