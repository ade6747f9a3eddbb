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

for image in busybox testdriver csi-snapshotter golang; do
  build $image --target $image --build-arg GOROOT="$goroot" --build-arg GOMODCACHE="$modules" \
    --file "$here/Containerfile" "$context"
done

# The sources keep their paths, which are part of the build cache's keys.
build csi-node-provisioner --platform "linux/$(go env GOARCH)" \
  --build-arg GO_IMAGE=localhost/golang:test --build-arg VERSION="$version" \
  --volume "$goroot:$goroot:ro" --volume "$modules:$modules" --volume "$cache:/gocache" "$here/../../.."

for image in busybox testdriver csi-snapshotter csi-node-provisioner; do
  buildah push --quiet localhost/$image:test "docker-archive:$out/$image.tar:localhost/$image:test"
done
