#!/bin/bash
# build.sh CONTEXT OUT VERSION [TARGET=NAME...]
#
# Writes the images to OUT as archives, with no daemon and no registry. CONTEXT
# is that of the Containerfile. Run it in mount and network namespaces of its own.
# Each further argument gives one of its targets the name of a published image.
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

# borrow_libraries DIR FILE... copies the host's libraries that the files need into the context.
borrow_libraries() {
  ldd "${@:2}" | grep -oP '\s\K/\S+' | sort -u | xargs cp --dereference --parents --target-directory "$context/$1"
}

borrow_gnu() {
  for program in sh dd; do install -D "$(command -v $program)" "$context/gnu/bin/$program"; done
  borrow_libraries gnu "$context"/gnu/bin/*
}

# $POSTGRES is the directory of its programs, as Debian lays them out.
borrow_postgres() {
  local libraries
  libraries=$("$POSTGRES/pg_config" --pkglibdir)
  mkdir -p "$context/postgres"
  tar --create --exclude bitcode --exclude 'llvmjit*' "$POSTGRES" "$libraries" "$("$POSTGRES/pg_config" --sharedir)" /usr/share/zoneinfo |
    tar --extract --directory "$context/postgres"
  borrow_libraries postgres "$POSTGRES"/* "$context/postgres/$libraries"/*.so
  cp "$here/postgres.sh" "$context/postgres"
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

for stand_in in "${@:4}"; do
  target=${stand_in%%=*} name=${stand_in#*=}
  if ! buildah inspect "localhost/$target:test" &>/dev/null; then
    case $target in gnu | postgres) "borrow_$target" ;; esac
    build "$target" --target "$target" --build-arg POSTGRES="${POSTGRES-}" --file "$here/Containerfile" "$context"
  fi
  buildah push --quiet "localhost/$target:test" "docker-archive:$out/${name//[\/:]/-}.tar:$name"
done
