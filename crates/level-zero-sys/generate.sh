#!/usr/bin/env bash
# Regenerates src/bindings.rs. Needs Debian's bindgen and libze-dev; building the crate does not.
set -euo pipefail
cd "$(dirname "$0")"
header=${1:-/usr/include/level_zero/ze_ddi.h}

# src/loader.rs names the functions in use. Other slots of a driver's tables stay opaque,
# which keeps the types of images, kernels and modules out of the output.
functions() { grep -oh 'ze_pfn[A-Za-z]*_t' "$1" | sort -u; }
unused=$(comm -23 <(functions "$header") <(functions src/loader.rs) | paste -sd'|')
tables='global|driver|device|context|command_queue|command_list|fence|event_pool|event|mem'
flags='init|command_queue_group_property|event_pool|event_scope'

bindgen "$header" --output src/bindings.rs \
    --raw-line '// Made by generate.sh from the Level Zero headers (Copyright Intel Corporation, MIT).' \
    --allowlist-type "ze_($tables)_dditable_t|ze_($flags)_flag_t|ze_api_version_t" \
    --opaque-type "$unused" \
    --default-enum-style consts --no-prepend-enum-name --with-derive-default \
    --no-doc-comments --no-layout-tests --size_t-is-usize
rustfmt --edition 2024 src/bindings.rs
