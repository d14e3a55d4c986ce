#!/bin/sh
# Regenerates src/bindings.rs from the libfabric 1.17 headers. Needs bindgen and rustfmt.
# Newer headers would describe larger structs than a 1.17 library allocates.
set -eu
cd "$(dirname "$0")"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cat >"$work/wrapper.h" <<'HEADER'
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_prov.h>
#if FI_MAJOR_VERSION != 1 || FI_MINOR_VERSION != 17
#error "these bindings are made from libfabric 1.17"
#endif
HEADER

{
    echo '// Made by generate.sh from the libfabric headers (BSD-2-Clause or GPL-2.0). Do not edit.'
    echo 'use std::ffi::*;'
    # Macros have no type in C: give each family the type of the field that it is stored in.
    bindgen "$work/wrapper.h" \
        --generate types,vars --no-layout-tests --no-doc-comments --disable-header-comment \
        --size_t-is-usize --with-derive-default --no-derive-debug --no-prepend-enum-name \
        --no-rustfmt-bindings \
        --allowlist-type 'fi_(provider|info|context2|ops_(cm|rma|tagged)|ep_attr|cq_.*entry|hmem_iface)' \
        --allowlist-type 'fid_(fabric|domain|ep|cq|av|mr)|fi_(mr_mode|wait_obj)' \
        --allowlist-var 'FI_.*' \
        --blocklist-type 'fi_(datatype|op|collective_op)' \
        --blocklist-type 'fi_ops_(atomic|collective|cntr|eq|av_set|poll|wait)' \
        --raw-line 'pub enum fi_ops_atomic {} pub enum fi_ops_collective {}' \
        --raw-line 'pub enum fi_ops_cntr {} pub enum fi_ops_eq {} pub enum fi_ops_av_set {}' \
        --raw-line 'pub enum fi_ops_poll {} pub enum fi_ops_wait {}' \
        --raw-line 'pub type fi_datatype = c_uint; pub type fi_op = c_uint;' \
        --raw-line 'pub type fi_collective_op = c_uint;' |
        rustfmt --edition 2024 |
        sed -E \
            -e 's/::std::os::raw:://g; s/::std::option:://g' \
            -e 's/^(pub const FI_(EVENT|ERRNO_[A-Z]+): )u32/\1u64/' \
            -e 's/^(pub const FI_(E[A-Z0-9]+|SUCCESS|MR_[A-Z_]+): )(u32|_bindgen_ty_[0-9]+)/\1c_int/' \
            -e 's/^(pub const FI_ENABLE: )c_int/\1c_uint/' \
            -e '/^pub const FI_(MAJOR|MINOR|REVISION)_VERSION/!s/^(pub const FI_[A-Z0-9_]+: )u32/\1u64/' \
            -e '/^pub const FI_(ADDR_UNSPEC|ADDR_NOTAVAIL|KEY_NOTAVAIL|SHARED_CONTEXT):/d'
} | rustfmt --edition 2024 --config-path ../.. >"$work/bindings.rs"
mv "$work/bindings.rs" src/bindings.rs
