#!/bin/bash
# build.sh CONTEXT OUT VERSION [NAME...]
#
# Writes the images to OUT as archives, with no daemon and no registry. CONTEXT
# is that of the Containerfile. Run it in mount and network namespaces of its own.
# Any further arguments are the images that the storage suite wants, for which stand-ins are made.
set -euo pipefail
context=$1 out=$2 version=$3
here=$(dirname "$(readlink -f "$0")")
goroot=$(go env GOROOT) modules=$(go env GOMODCACHE) cache=$(go env GOCACHE)

# Buildah writes here whatever its flags say.
mkdir -p /var/lib/containers
mount -t tmpfs -o size=6g tmpfs /var/lib/containers

buildah() {
  command buildah --root /var/lib/containers/storage --runroot /var/lib/containers/run --storage-driver vfs "$@"
}

build() {
  buildah build --isolation chroot --pull-never --cni-config-dir /var/lib/containers/cni --tag "localhost/$1:test" "${@:2}"
}

# borrow DIR PROGRAM copies one of the host's programs, with its libraries, into the context.
borrow() {
  local program
  program=$(command -v "$2")
  install -D "$program" "$context/$1/bin/$2"
  ldd "$program" | grep -o '/[^ ]*' | xargs cp --dereference --parents --target-directory "$context/$1"
}

for image in busybox testdriver csi-snapshotter golang; do
  build $image --target $image --build-arg GOROOT="$goroot" --build-arg GOMODCACHE="$modules" \
    --file "$here/Containerfile" "$context"
done

# The sources keep their paths, which are part of the build cache's keys.
build csi-node-provisioner --platform "linux/$(go env GOARCH)" --build-arg VERSION="$version" --build-arg GO_IMAGE=localhost/golang:test \
  --volume "$goroot:$goroot:ro" --volume "$modules:$modules" --volume "$cache:/gocache" "$here/../../.."

for image in busybox testdriver csi-snapshotter csi-node-provisioner; do
  buildah push --quiet localhost/$image:test "docker-archive:$out/$image.tar:localhost/$image:test"
done

if [ $# -gt 3 ]; then
  borrow gnu sh
  borrow gnu dd
  for image in agnhost gnu; do
    build $image --target $image --file "$here/Containerfile" "$context"
  done
  for name in "${@:4}"; do
    case $name in
    */agnhost:*) image=agnhost ;;
    */glibc-*) image=gnu ;;
    *) image=busybox ;;
    esac
    buildah push --quiet localhost/$image:test "docker-archive:$out/${name//[\/:]/-}.tar:$name"
  done
fi
