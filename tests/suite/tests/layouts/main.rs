//! Tests of layouts and of partitioned messages on launched ranks.

mod exchanges;
mod foreign;
mod partitioned;
mod shapes;
mod streams;

use rankwire_suite::{BACKENDS, Case, Setup};

fn main() -> std::process::ExitCode {
    let mut cases = vec![
        Case::new("bad_layouts_are_refused_before_anything_is_sent", 1, shapes::refusals),
        Case::new("a_short_message_fails_a_persistent_step", 2, exchanges::short_message),
        Case::new("ndarray_views_go_as_they_lie", 2, foreign::arrays),
        Case::new("serde_values_arrive_or_name_the_wrong_type", 2, foreign::values),
    ];
    for backend in BACKENDS {
        for setup in [Setup::SharedMemory, Setup::Tcp, Setup::with_hmem(backend)] {
            let name = "any_layout_feeds_any_other_and_gaps_stay";
            cases.push(Case::on_gpu(backend, name, 2, shapes::matrix).over(setup));
        }
        cases.push(Case::on_gpu(backend, "halos_cross_step_after_step", 3, exchanges::halos));
    }
    cases.extend(partitioned::cases());
    cases.extend(BACKENDS.map(|it| Case::on_gpu(it, "stream_calls_take_gaps", 2, streams::gaps)));
    let name = "many_tiny_blocks_take_a_handful_of_copies";
    let handful = Case::on_gpu(rankwire::Backend::LevelZero, name, 2, shapes::handful);
    cases.push(handful.over(Setup::Tcp));
    rankwire_suite::main(cases)
}
