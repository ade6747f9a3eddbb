# docker buildx build --platform linux/amd64,linux/arm64 --build-arg VERSION=v1.2.3 .

ARG GO_IMAGE=golang:1.26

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

# The main image has the mover too. This one is for those who want it apart.
FROM scratch AS mover
COPY --from=build /out/mover /mover
ENTRYPOINT ["/mover"]

# There is no USER: like external-provisioner, the sidecar must open a socket
# that a root driver made. The coordinator can run as anyone.
FROM scratch
ARG VERSION
LABEL org.opencontainers.image.title="csi-node-provisioner" \
      org.opencontainers.image.description="Provisions node-local volumes beside a CSI driver on every node" \
      org.opencontainers.image.version="$VERSION"
COPY --from=build /out/csi-node-provisioner /out/mover /
ENTRYPOINT ["/csi-node-provisioner"]
