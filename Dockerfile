# docker buildx build --platform linux/amd64,linux/arm64 --build-arg VERSION=v1.2.3 .
# Add --target mover for the image that copies volumes between nodes.

ARG GO_IMAGE=golang:1.26
# It must have rsync 3.2.5 or later, or be able to install that with apk.
ARG MOVER_BASE=alpine:3.22

# Go cross-compiles, so no target platform needs emulation.
FROM --platform=$BUILDPLATFORM $GO_IMAGE AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS
ARG TARGETARCH
ARG VERSION
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -ldflags "-s -w -X main.version=$VERSION" -o /out/ ./cmd/...

FROM $MOVER_BASE AS mover
RUN command -v rsync || apk add --no-cache rsync
COPY --from=build /out/mover /mover
ENTRYPOINT ["/mover"]

# There is no USER: like external-provisioner, the sidecar must open a socket
# that a root driver made. The coordinator can run as anyone.
FROM scratch
ARG VERSION
LABEL org.opencontainers.image.title="csi-node-provisioner" \
      org.opencontainers.image.description="Provisions node-local volumes beside a CSI driver on every node" \
      org.opencontainers.image.version="$VERSION"
COPY --from=build /out/csi-node-provisioner /csi-node-provisioner
ENTRYPOINT ["/csi-node-provisioner"]
