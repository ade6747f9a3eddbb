#!/bin/bash
# build.sh CONTEXT OUT VERSION
#
# Writes the images to OUT as archives, with no daemon and no registry. CONTEXT
# is that of the Containerfile. Run it in mount and network namespaces of its own.
set -euo pipefail
context=$1 out=$2 version=$3
here=$(dirname "$(readlink -f "$0")")
goroot=$(go env GOROOT) modules=$(go env GOMODCACHE) cache=$(go env GOCACHE)

# Buildah writes here whatever its flags say.
mkdir -p /var/lib/containers
mount -t tmpfs tmpfs /var/lib/containers

buildah() {
  command buildah --root /var/lib/containers/storage --runroot /var/lib/containers/run --storage-driver vfs "$@"
}

build() {
  buildah build --isolation chroot --pull-never --cni-config-dir /var/lib/containers/cni --tag "localhost/$1:test" "${@:2}"
}

rsync=$(command -v rsync)
install -D "$rsync" "$context/rsync/bin/rsync"
ldd "$rsync" | grep -o '/[^ ]*' | xargs cp --dereference --parents --target-directory "$context/rsync"

for image in busybox testdriver csi-snapshotter rsync golang; do
  build $image --target $image --build-arg GOROOT="$goroot" --build-arg GOMODCACHE="$modules" \
    --file "$here/Containerfile" "$context"
done

# The sources keep their paths, which are part of the build cache's keys.
product() {
  build "$@" --platform "linux/$(go env GOARCH)" --build-arg VERSION="$version" \
    --build-arg GO_IMAGE=localhost/golang:test --build-arg MOVER_BASE=localhost/rsync:test \
    --volume "$goroot:$goroot:ro" --volume "$modules:$modules" --volume "$cache:/gocache" "$here/../../.."
}
product csi-node-provisioner
product csi-node-provisioner-mover --target mover

for image in busybox testdriver csi-snapshotter csi-node-provisioner csi-node-provisioner-mover; do
  buildah push --quiet localhost/$image:test "docker-archive:$out/$image.tar:localhost/$image:test"
done
