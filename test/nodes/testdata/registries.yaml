# The suite's images are built here, and never pulled.
promoterE2eRegistry: localhost/e2e
gcRegistry: localhost/e2e
