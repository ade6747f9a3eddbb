version: "2"
run:
  build-tags: [nodes, disks]
linters:
  default: standard
  enable: [bodyclose, errorlint, misspell, nolintlint, unconvert, unparam]
  exclusions:
    rules:
      # A test reads better when it names its objects.
      - {path: _test\.go, linters: [unparam], text: always receives}
formatters:
  enable: [goimports]
  settings:
    goimports:
      local-prefixes: [github.com/csi-node-provisioner]
