//! Breaks each rule, and names the report that must follow.

use ofi_sys::*;
use ofi_test_provider::Kind;

use crate::Case;
use crate::gpu::{Gpu, KINDS};
use crate::user::{Buffer, User, context, host, pointer};

fn breach(name: &str, report: &str, run: impl Fn(User) + 'static) -> Case {
    Case::new(format!("{name}_is_reported"), move || run(User::looped())).expecting(report)
}

fn access(access: u64) -> fi_mr_attr {
    fi_mr_attr { access, ..Default::default() }
}

pub fn cases() -> Vec<Case> {
    let gpu_cases = KINDS.into_iter().flat_map(level_zero).map(Case::on_gpu);
    let wrong_device = breach("naming_another_device", "wrong device: 1", |user| {
        let mut attributes = fi_mr_attr { iface: FI_HMEM_ZE, ..access(FI_SEND) };
        attributes.device.ze = 1;
        let memory = Gpu::new().allocate(Kind::Device, 64);
        let _ = user.register_as(Buffer::unregistered(memory, 64), attributes);
    });
    let gpu_cases = gpu_cases.chain([wrong_device.on_gpu()]);
    contexts().into_iter().chain(regions()).chain(messages()).chain(gpu_cases).collect()
}

fn contexts() -> Vec<Case> {
    vec![
        breach("a_missing_context", "has no context", |user| {
            user.try_receive(user.buffer(&[0]), 1, 0);
        }),
        breach("contexts_only_as_far_apart_as_fi_context", "overlaps", |user| {
            let pair = host(&[0; 96]);
            user.try_receive(user.buffer(&[0]), 1, pair);
            user.try_receive(user.buffer(&[0]), 2, pair + size_of::<fi_context>());
        }),
        breach("a_write_to_a_context", "was written to while in use", |user| {
            let context = user.receive(user.buffer(&[0]), 1);
            // SAFETY: the context is leaked memory of 64 bytes.
            unsafe { pointer(context + 63).cast::<u8>().write(0) };
            user.send(user.buffer(&[1]), 1);
            user.wait(2);
        }),
    ]
}

fn regions() -> Vec<Case> {
    let plain = || Buffer::unregistered(host(&[0; 8]), 8);
    vec![
        breach("an_unregistered_send", "send with unregistered host memory", move |user| {
            user.send(plain(), 1);
        }),
        breach("a_closed_region", "of no open region", |user| {
            let buffer = user.buffer(&[0]);
            buffer.close();
            user.receive(buffer, 1);
        }),
        breach("a_region_of_another_domain", "of no open region", |user| {
            user.buffer(&[0]);
            user.receive(User::looped().buffer(&[0]), 1);
        }),
        breach("a_region_not_enabled", "not bound and enabled", move |user| {
            user.receive(user.register_only(plain(), access(FI_RECV)).unwrap(), 1);
        }),
        breach("a_receive_into_a_send_region", "lacks that access", move |user| {
            user.receive(user.register_as(plain(), access(FI_SEND)).unwrap(), 1);
        }),
        breach("a_buffer_past_its_region", "outside its region", |user| {
            user.send(Buffer { len: 9, ..user.buffer(&[0; 8]) }, 1);
        }),
        breach("registering_unmapped_memory", "not all mapped", |user| {
            let _ = user.register(4096, 8, FI_HMEM_SYSTEM);
        }),
        breach("host_memory_called_level_zero", "wrong interface", |user| {
            let _ = user.register(host(&[0]), 1, FI_HMEM_ZE);
        }),
        breach("closing_a_region_in_use", "closed while in use", |user| {
            let buffer = user.buffer(&[0]);
            user.receive(buffer, 1);
            buffer.close();
        }),
        breach("a_leaked_region", "closed with 1 regions", |user| {
            user.buffer(&[0]);
            user.close();
        }),
    ]
}

fn messages() -> Vec<Case> {
    vec![
        breach("truncation", "a message of 9 bytes met a receive of 8", |user| {
            user.receive(user.buffer(&[0; 8]), 1);
            user.send(user.buffer(&[0; 9]), 1);
            user.wait(2);
        }),
        breach("an_unexpected_tagged_message", "tag 0x2 found no posted receive", |user| {
            user.try_receive(user.buffer(&[0]), 1, context());
            user.send(user.buffer(&[0]), 2);
            user.wait(2);
        }),
        breach("a_long_inject", "inject_size", |user| user.inject(host(&[0; 129]), 129, 0)),
        breach("wide_remote_data", "cq_data_size", |user| user.inject(0, 0, 1 << 32)),
    ]
}

fn level_zero(kind: Kind) -> Vec<Case> {
    let memory = move || Gpu::new().allocate(kind, 64);
    let breach = |name: &str, report: &str, run: Box<dyn Fn(User)>| {
        let name = name.replace("KIND", &kind.name().replace('-', "_"));
        breach(&name, &report.replace("KIND", kind.name()), run)
    };
    let reallocate = move |gpu: &Gpu, address| {
        gpu.free(address);
        assert_eq!(gpu.allocate(kind, 64), address, "the driver did not reuse the address");
    };
    vec![
        breach(
            "injected_KIND_memory",
            "KIND memory was injected",
            Box::new(move |user| user.inject(memory() + 8, 8, 0)),
        ),
        breach(
            "unregistered_KIND_memory",
            "receive with unregistered KIND memory",
            Box::new(move |user| _ = user.receive(Buffer::unregistered(memory(), 8), 1)),
        ),
        breach(
            "KIND_memory_called_host",
            "wrong interface: 0 for KIND memory",
            Box::new(move |user| _ = user.register(memory(), 8, FI_HMEM_SYSTEM)),
        ),
        breach(
            "KIND_memory_without_hmem",
            "KIND memory was registered without FI_HMEM",
            Box::new(move |_| _ = User::open(0).register(memory(), 8, FI_HMEM_ZE)),
        ),
        breach(
            "a_region_past_its_KIND_allocation",
            "runs past the end of its KIND allocation",
            Box::new(move |user| _ = user.register(memory(), 1 << 30, FI_HMEM_ZE)),
        ),
        breach(
            "a_stale_region_of_KIND_memory",
            "stale registration",
            Box::new(move |user| {
                let gpu = Gpu::new();
                let buffer = user.register(gpu.allocate(kind, 64), 64, FI_HMEM_ZE).unwrap();
                reallocate(&gpu, buffer.address);
                user.send(buffer, 1);
            }),
        ),
        breach(
            "KIND_memory_freed_under_a_receive",
            "stale registration",
            Box::new(move |user| {
                let gpu = Gpu::new();
                let buffer = user.register(gpu.allocate(kind, 64), 64, FI_HMEM_ZE).unwrap();
                user.receive(buffer, 1);
                reallocate(&gpu, buffer.address);
                user.send(user.buffer(&[1]), 1);
                user.wait(2);
            }),
        ),
    ]
}
