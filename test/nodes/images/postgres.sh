#!/bin/sh
# As much of the official image's entry point as the tutorial relies on.
set -eu
mkdir -p "$PGDATA"
chown postgres "$PGDATA"
[ -s "$PGDATA/PG_VERSION" ] || su postgres -c "PATH=$PATH initdb"
exec su postgres -c "PATH=$PATH exec postgres"
