//! `rankwire info`: what this machine offers, every setting, and the route table.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::ExitCode;

use clap::Args;
use rankwire::info::{Info, Routes};
use serde_json::{Value, json};

#[derive(Args)]
pub struct Flags {
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

pub fn main(flags: &Flags) -> ExitCode {
    let info = match Info::gather() {
        Ok(info) => info,
        Err(error) => return crate::fail(&error),
    };
    let text = if flags.json { Ok(format!("{:#}\n", to_json(&info))) } else { to_text(&info) };
    match std::io::stdout().write_all(text.unwrap_or_default().as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => crate::fail(&error),
        _ => ExitCode::SUCCESS,
    }
}

fn to_text(info: &Info) -> Result<String, std::fmt::Error> {
    let mut out = format!("rankwire {}, wire version {}\n", env!("CARGO_PKG_VERSION"), info.wire);
    writeln!(out, "\nGPUs")?;
    for gpus in &info.gpus {
        if gpus.names.is_empty() {
            writeln!(out, "  {}: no driver, or no device", gpus.backend)?;
        }
        for (ordinal, name) in gpus.names.iter().enumerate() {
            writeln!(out, "  {} {ordinal}: {name}", gpus.backend)?;
        }
    }
    writeln!(out, "\nlibfabric {}", info.libfabric.as_deref().unwrap_or("(none)"))?;
    for provider in &info.providers {
        let claim = if provider.claims_hmem { ", claims HMEM" } else { "" };
        writeln!(out, "  {} on {}{claim}", provider.name, provider.domain)?;
    }
    if !info.nics.is_empty() {
        writeln!(out, "\nNICs\n  a lone rank here: {}", info.nics.join(", "))?;
        for (gpu, nics) in &info.nics_of_gpus {
            writeln!(out, "  a rank on GPU {gpu}: {}", nics.join(", "))?;
        }
    }
    writeln!(out, "\nSettings")?;
    for setting in &info.settings {
        let default = if setting.default.is_empty() { "unset" } else { setting.default };
        match &setting.value {
            Some(value) => writeln!(out, "  {} = {value} (default: {default})", setting.name)?,
            None => writeln!(out, "  {}: {default}", setting.name)?,
        }
        writeln!(out, "      {}", setting.help)?;
    }
    for Routes { transport, rows } in &info.routes {
        writeln!(out, "\nRoutes over {transport}")?;
        for row in rows {
            let sizes = match row.to {
                Some(to) => format!("{} to {to} B", row.from),
                None => format!("{} B and up", row.from),
            };
            writeln!(out, "  {:<5}{sizes:<20}{:<13}{}", row.memory, row.route, row.reason)?;
            if let Some((route, reason)) = row.otherwise {
                writeln!(out, "  {:>24} {route:<13}{reason}", "if refused:")?;
            }
        }
    }
    if !info.notes.is_empty() {
        writeln!(out, "\nNotes\n  {}", info.notes.join("\n  "))?;
    }
    Ok(out)
}

fn to_json(info: &Info) -> Value {
    let gpus = info.gpus.iter().flat_map(|gpus| {
        let backend = gpus.backend.to_string();
        let numbered = gpus.names.iter().enumerate();
        numbered.map(move |(at, name)| json!({"backend": backend, "ordinal": at, "name": name}))
    });
    let providers = (info.providers.iter())
        .map(|it| json!({"name": it.name, "domain": it.domain, "claims_hmem": it.claims_hmem}));
    let nics_of_gpus =
        info.nics_of_gpus.iter().map(|(gpu, nics)| json!({"gpu": gpu, "nics": nics}));
    let settings = (info.settings.iter()).map(
        |it| json!({"name": it.name, "value": it.value, "default": it.default, "help": it.help}),
    );
    let routes = info.routes.iter().flat_map(|routes| {
        routes.rows.iter().map(|row| {
            json!({
                "transport": routes.transport, "memory": row.memory,
                "from_bytes": row.from, "to_bytes": row.to,
                "route": row.route.to_string(), "reason": row.reason,
                "if_refused": row.otherwise.map(|(route, _)| route.to_string()),
            })
        })
    });
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "wire_version": info.wire,
        "gpus": gpus.collect::<Value>(),
        "libfabric": {"version": info.libfabric, "providers": providers.collect::<Value>()},
        "nics": {"lone_rank": info.nics, "gpus": nics_of_gpus.collect::<Value>()},
        "settings": settings.collect::<Value>(),
        "routes": routes.collect::<Value>(),
        "notes": info.notes,
    })
}
