version: "2"
run:
  build-tags: [nodes]
  timeout: 20m
linters:
  default: standard
  enable: [bodyclose, errorlint, misspell, nolintlint, unconvert, unparam]
formatters:
  enable: [goimports]
  settings:
    goimports:
      local-prefixes: [github.com/csi-node-provisioner]
