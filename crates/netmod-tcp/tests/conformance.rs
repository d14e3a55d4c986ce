//! The tests that every transport must pass, over loopback.

use netmod_tcp::TcpTransport;

fn main() -> std::process::ExitCode {
    let connect = |size: usize| {
        let open = |rank| TcpTransport::open([rank as u8; 16], Some("lo")).unwrap();
        let mut ranks: Vec<_> = (0..size).map(open).collect();
        let addresses: Vec<_> = ranks.iter().map(TcpTransport::address).collect();
        for transport in &mut ranks {
            for (peer, &address) in addresses.iter().enumerate() {
                transport.add(peer, [peer as u8; 16], address).unwrap();
            }
        }
        ranks
    };
    let trials = transport_conformance::trials("tcp", connect);
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit_code()
}
