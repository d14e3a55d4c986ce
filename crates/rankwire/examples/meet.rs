//! Starts, meets the other ranks, prints its share of memory, and stops. `ci/measure/scale` runs it.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let world = rankwire::init()?;
    world.barrier()?;
    let memory = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    println!("{}", memory.lines().find(|line| line.starts_with("Pss:")).unwrap_or_default());
    Ok(world.finalize()?)
}
