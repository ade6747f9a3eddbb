# Builds, signs and publishes a release from its tag. The signatures are keyless: they name this workflow and the tag.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions: {}

jobs:
  release:
    runs-on: ubuntu-24.04
    permissions:
      contents: write # For the release and its files.
      packages: write # For the images and the chart.
      id-token: write # For the signatures.
    env:
      REGISTRY: ghcr.io
      VERSION: ${{ github.ref_name }}
      URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-go@v6
        with: {go-version: "1.26", check-latest: true, cache: false}
      - uses: azure/setup-helm@v4
        with: {version: v4.2.0}
      - uses: sigstore/cosign-installer@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}

      - name: Name the image
        run: echo "IMAGE=$REGISTRY/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"

      - name: Build the files
        run: make vulncheck release

      - name: Publish and sign the images
        run: |
          publish() {
            docker buildx build --push --platform linux/amd64,linux/arm64 --build-arg "VERSION=$VERSION" --sbom true \
              --metadata-file "$RUNNER_TEMP/image.json" --tag "$1:$VERSION" "${@:2}" .
            cosign sign --yes "$1@$(jq --raw-output '."containerimage.digest"' "$RUNNER_TEMP/image.json")"
          }
          publish "$IMAGE"
          publish "$IMAGE/mover" --target mover

      - name: Publish and sign the chart
        shell: bash
        run: |
          helm push dist/*.tgz "oci://$IMAGE/charts" 2>&1 | tee "$RUNNER_TEMP/pushed"
          cosign sign --yes "$IMAGE/charts/csi-node-provisioner@$(awk '/^Digest:/ {print $2}' "$RUNNER_TEMP/pushed")"

      - name: Publish and sign the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cosign sign-blob --yes --bundle dist/SHA256SUMS.bundle dist/SHA256SUMS
          gh release create "$VERSION" dist/* --verify-tag --notes "See CHANGELOG.md for the upgrade steps. Built with $(go env GOVERSION) and Helm $(helm version --short)."
