//! Shares out a host's CPUs among its ranks.
//!
//! Each rank first gets a *domain*: the whole host, its part of a spread, or the NUMA node of its
//! GPU. It is then bound within that, by its place among the ranks of the same domain.

use super::gpus::Gpus;
use super::policy::{Binding, Cores, Spread, Target};
use super::topology::{Cpus, Level, spell_list};

/// What a host has to share out, and to whom.
pub struct Sharing<'a> {
    pub binding: &'a Binding,
    pub cpus: &'a Cpus,
    pub gpus: &'a Gpus,
    pub gpus_per_rank: Option<usize>,
    /// The job's numbers for the host's ranks.
    pub ranks: &'a [usize],
}

impl Sharing<'_> {
    /// The CPUs of each rank, or why the host cannot give what was asked for.
    pub fn plan(&self) -> Result<Vec<Cpus>, String> {
        let (binding, count) = (self.binding, self.ranks.len());
        let cpus = match &binding.within {
            Some(places) if count > 0 => pick(self.cpus, binding.unit(), places)?,
            _ => self.cpus.clone(),
        };
        match &binding.target {
            _ if cpus.is_empty() => return Ok(vec![cpus; count]),
            Target::None => return Ok(vec![cpus; count]),
            Target::Listed(lists) => {
                return lists.iter().cycle().take(count).map(|list| listed(&cpus, list)).collect();
            }
            Target::Ranked(all) => {
                return self.ranks.iter().map(|&rank| self.ranked(&cpus, &all[rank])).collect();
            }
            Target::Auto | Target::Gpu | Target::Groups(..) => {}
        }
        if let Some(spread) = binding.spread.filter(|spread| !self.is_about_cores(spread)) {
            return Ok(self.bind(&cpus, &self.spread_out(&cpus, spread)));
        }
        let plain = self.bind(&cpus, &vec![cpus.clone(); count]);
        let Some(near) = self.near_gpus(&cpus).map(|domains| self.bind(&cpus, &domains)) else {
            return Ok(plain);
        };
        // Unasked, it is only a guess that local rank N uses GPU N, and must cost no rank a core.
        let is_asked = self.gpus_per_rank.is_some() || binding.target == Target::Gpu;
        let is_no_loss =
            |(near, plain): (&Cpus, &Cpus)| near.numbers().len() >= plain.numbers().len();
        let is_free = binding.target == Target::Auto && near.iter().zip(&plain).all(is_no_loss);
        Ok(if is_asked || is_free { near } else { plain })
    }

    /// Open MPI's `core:PE=4` asks for four cores in a row, not for four within one core.
    fn is_about_cores(&self, spread: &Spread) -> bool {
        self.binding.width.is_some() && matches!(spread.level, Level::Core | Level::Thread)
    }

    fn spread_out(&self, cpus: &Cpus, spread: Spread) -> Vec<Cpus> {
        let groups = cpus.groups(spread.level);
        let parts: Vec<Cpus> = groups.chunks(spread.groups).map(|it| it.iter().collect()).collect();
        let part = |index: usize| index / spread.ranks % parts.len();
        let mut places: Vec<_> = (0..self.ranks.len()).map(part).collect();
        if self.binding.in_blocks {
            places.sort_unstable();
        }
        places.into_iter().map(|place| parts[place].clone()).collect()
    }

    /// Each rank's CPUs near its GPU. `None` unless there are enough of those for every rank.
    fn near_gpus(&self, cpus: &Cpus) -> Option<Vec<Cpus>> {
        let each = self.gpus_per_rank.unwrap_or(1);
        let near = |rank| Some(cpus.among(&self.gpus.cpus_near(rank, each)?));
        let domains: Vec<_> = (0..self.ranks.len()).map(near).collect::<Option<_>>()?;
        let has_room = |(domain, (_, sharers)): (&Cpus, (usize, usize))| match self.binding.width {
            Some(width) => sharers * width <= domain.groups(self.binding.unit()).len(),
            None => sharers <= domain.numbers().len(),
        };
        domains.iter().zip(places(&domains)).all(has_room).then_some(domains)
    }

    fn bind(&self, cpus: &Cpus, domains: &[Cpus]) -> Vec<Cpus> {
        let unit = self.binding.unit();
        let within = |(domain, (place, sharers)): (&Cpus, (usize, usize))| {
            let (level, count) = match (self.binding.width, &self.binding.target) {
                (Some(width), _) => (unit, width),
                (None, &Target::Groups(level, count)) => (level, count),
                (None, _) => return equal_share(domain, unit, place, sharers),
            };
            let mut groups = cpus.groups(level);
            groups.retain(|group| group.overlaps(domain));
            let own = groups.iter().cycle().skip(place * count % groups.len());
            own.take(count.min(groups.len())).collect()
        };
        domains.iter().zip(places(domains)).map(within).collect()
    }

    fn ranked(&self, cpus: &Cpus, Cores { sockets, cores }: &Cores) -> Result<Cpus, String> {
        let cores_of = |part: Cpus| match cores {
            Some(cores) => pick(&part, self.binding.unit(), cores),
            None => Ok(part),
        };
        let Some(sockets) = sockets else { return cores_of(cpus.clone()) };
        let parts = sockets.iter().map(|&socket| cores_of(pick(cpus, Level::Socket, &[socket])?));
        Ok(parts.collect::<Result<Vec<_>, _>>()?.iter().collect())
    }
}

/// For each rank, its place among those with the same domain, and how many those are.
fn places(domains: &[Cpus]) -> Vec<(usize, usize)> {
    let mut counts: Vec<(&Cpus, usize)> = Vec::new();
    let mut seats = Vec::new();
    for domain in domains {
        let index = counts.iter().position(|(known, _)| *known == domain).unwrap_or_else(|| {
            counts.push((domain, 0));
            counts.len() - 1
        });
        seats.push((counts[index].1, index));
        counts[index].1 += 1;
    }
    seats.into_iter().map(|(place, index)| (place, counts[index].1)).collect()
}

/// Whole cores; hardware threads if the ranks outnumber the cores; all if they outnumber those too.
fn equal_share(domain: &Cpus, unit: Level, place: usize, sharers: usize) -> Cpus {
    let mut choices = [unit, Level::Thread].into_iter().map(|level| domain.groups(level));
    let Some(groups) = choices.find(|groups| sharers <= groups.len()) else {
        return domain.clone();
    };
    // Spare cores fall between the shares, which spreads the ranks evenly over sockets.
    groups[place * groups.len() / sharers..][..groups.len() / sharers].iter().collect()
}

/// The groups of a level that have these places among those of `cpus`.
fn pick(cpus: &Cpus, level: Level, places: &[usize]) -> Result<Cpus, String> {
    let groups = cpus.groups(level);
    let missing = |place| {
        let (kind, count) = (format!("{level:?}").to_lowercase(), groups.len());
        format!(
            "there is no {kind} {place} to bind to; the launcher may use {count}, counted from 0"
        )
    };
    places.iter().map(|place| groups.get(*place).ok_or_else(|| missing(place))).collect()
}

fn listed(cpus: &Cpus, list: &[usize]) -> Result<Cpus, String> {
    let allowed = cpus.numbers();
    match list.iter().find(|cpu| !allowed.contains(cpu)) {
        Some(cpu) => {
            Err(format!("cannot bind to CPU {cpu}; the launcher may use {}", spell_list(allowed)))
        }
        None => Ok(cpus.among(list)),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use super::super::assembly::parse;
    use super::super::made_up_host::MadeUpHost;
    use super::*;

    fn plan(host: &MadeUpHost, cpus: &Cpus, flags: &str) -> Result<String, String> {
        let words: Vec<_> = flags.split(' ').chain(["a"]).map(OsString::from).collect();
        let job = parse("mpiexec", &words, |_| None).unwrap();
        let (gpus, ranks) = (Gpus::find(host.root(), |_| None), Vec::from_iter(0..job.size()));
        let (binding, gpus_per_rank) = (&job.binding, job.gpus_per_rank);
        let plan = Sharing { binding, cpus, gpus: &gpus, gpus_per_rank, ranks: &ranks }.plan()?;
        Ok(plan.iter().map(|cpus| spell_list(cpus.numbers())).collect::<Vec<_>>().join(" "))
    }

    /// Only the first thread of each core is allowed, which keeps the lists short.
    fn on_cores(host: &MadeUpHost, flags: &str) -> String {
        let cores = host.cpus().groups(Level::Core).len();
        plan(host, &Cpus::read(host.root(), 0..cores), flags).unwrap()
    }

    #[test]
    fn auto_gives_equal_shares_of_cores_then_of_threads_and_then_does_not_bind() {
        let host = MadeUpHost::new(1, 1, 4);
        let plan = |flags| plan(&host, &host.cpus(), flags).unwrap();
        assert_eq!(plan("-n 1"), "0-7");
        assert_eq!(plan("-n 2"), "0-1,4-5 2-3,6-7");
        assert_eq!(plan("-n 3"), "0,4 1,5 2,6");
        assert_eq!(plan("-n 5"), "0 4 5 2 3");
        assert_eq!(plan("-n 9"), ["0-7"; 9].join(" "));
        assert_eq!(plan("-n 5 -bind-to core"), "0,4 1,5 2,6 3,7 0,4");
        assert_eq!(plan("-n 3 -bind-to hwthread"), "0 4 1");
        assert_eq!(plan("-n 2 --use-hwthread-cpus --map-by slot:PE=3"), "0-1,4 2,5-6");
    }

    #[test]
    fn the_policies_of_hydra_and_open_mpi_give_their_layouts() {
        let host = MadeUpHost::new(2, 2, 4);
        for (flags, layout) in [
            ("-n 3 -bind-to socket", "0-7 8-15 0-7"),
            ("-n 3 --bind-to numa", "0-3 4-7 8-11"),
            ("-n 3 --bind-to l3cache", "0-1 2-3 4-5"),
            ("-n 3 -bind-to core:3", "0-2 3-5 6-8"),
            ("-n 4 -bind-to core -map-by socket", "0 8 1 9"),
            ("-n 4 --bind-to core --map-by package --rank-by fill", "0 1 8 9"),
            ("-n 3 -bind-to core -map-by core:2", "0 2 4"),
            ("-n 2 --map-by core", "0 1"),
            ("-n 3 --map-by core --bind-to socket", "0-7 0-7 0-7"),
            ("-n 4 --map-by socket", "0-3 8-11 4-7 12-15"),
            ("-n 3 --map-by socket:PE=2", "0-1 8-9 2-3"),
            ("-n 3 --map-by core:pe=3 --bind-to core", "0-2 3-5 6-8"),
            ("-n 4 --map-by ppr:2:socket:PE=3", "0-2 3-5 8-10 11-13"),
            ("-n 4 --npersocket 2 --bind-to socket", "0-7 0-7 8-15 8-15"),
            ("-n 2 --cpu-set 4-7 --bind-to core:overload-allowed", "4 5"),
            ("-n 2 --cpu-set 4-7 --bind-to none", "4-7 4-7"),
            ("-n 3 -bind-to user:0+2,5", "0,2 5 0,2"),
            ("-n 2 --cpu-bind list:0-3:8,9", "0-3 8-9"),
            ("-n 2 --depth=4 --cpu-bind depth", "0-3 4-7"),
        ] {
            assert_eq!(on_cores(&host, flags), layout, "{flags}");
        }
        let refusal = |flags| plan(&host, &host.cpus(), flags).unwrap_err();
        assert!(refusal("-bind-to user:32").contains("may use 0-31"));
        assert!(refusal("--cpu-set 16").contains("no core 16"));
    }

    #[test]
    fn a_rank_file_names_cores_of_the_host_or_of_a_socket() {
        let host = MadeUpHost::new(2, 1, 4);
        host.write(
            "ranks",
            "rank 1=localhost slot=1:0-1\nrank 0=localhost slot=3,5\nrank 2=localhost slot=0:*",
        );
        assert_eq!(on_cores(&host, &format!("-rf {}/ranks", host.root().display())), "3,5 4-5 0-3");
    }

    #[test]
    fn ranks_follow_gpus_that_are_wired_in_reverse_as_on_perlmutter() {
        let host = MadeUpHost::new(1, 4, 16).with_nvidia(&[3, 2, 1, 0]);
        assert_eq!(on_cores(&host, "-n 4 --gpu-per-rank"), "48-63 32-47 16-31 0-15");
        assert_eq!(on_cores(&host, "-n 4"), "48-63 32-47 16-31 0-15");
        assert_eq!(on_cores(&host, "-n 2"), "0-31 32-63");
        assert_eq!(on_cores(&host, "-n 5 --gpu-per-rank --bind-to core"), "48 32 16 0 49");
        assert_eq!(on_cores(&host, "-n 2 -gpus-per-proc 2"), "48-63 16-31");
    }

    #[test]
    fn pairs_of_gpus_share_a_numa_node_as_on_a_dgx_a100_and_on_frontier() {
        let dgx = MadeUpHost::new(2, 4, 16).with_nvidia(&[3, 3, 1, 1, 7, 7, 5, 5]);
        let near = "48-55 56-63 16-23 24-31 112-119 120-127 80-87 88-95";
        assert_eq!(on_cores(&dgx, "-n 8 --gpu-per-rank"), near);
        assert_eq!(on_cores(&dgx, "-n 8 --bind-to gpu"), near);
        assert!(on_cores(&dgx, "-n 8").starts_with("0-15 16-31"));
        let frontier = MadeUpHost::new(1, 4, 16).with_amd(&[3, 3, 1, 1, 0, 0, 2, 2]);
        assert_eq!(on_cores(&frontier, "-n 8"), "48-55 56-63 16-23 24-31 0-7 8-15 32-39 40-47");
    }

    #[test]
    fn twelve_tiles_share_two_sockets_as_on_aurora() {
        let host = MadeUpHost::new(2, 1, 52).with_intel(&[0, 0, 0, 1, 1, 1], "drm/card0/gt/gt");
        let layout = "0-7 8-15 17-24 26-33 34-41 43-50 52-59 60-67 69-76 78-85 86-93 95-102";
        assert_eq!(on_cores(&host, "-n 12 --gpu-per-rank"), layout);
    }

    #[test]
    fn ranks_keep_their_shares_if_the_cpus_near_their_gpus_are_not_theirs() {
        let host = MadeUpHost::new(2, 1, 4).with_nvidia(&[1, 1]);
        let few = Cpus::read(host.root(), 0..5);
        assert_eq!(plan(&host, &few, "-n 2 --gpu-per-rank").unwrap(), "0-1 2-3");
    }
}
