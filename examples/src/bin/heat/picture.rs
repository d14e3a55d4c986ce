//! Draws temperatures as a PNG.

use std::io::Write;

use anyhow::Result;
use rankwire_examples::Output;

/// Temperatures from 0 to 1 run from black through red and yellow to white.
pub fn write(output: Output, plate: &[f32], width: u16, height: u16) -> Result<()> {
    let glow = |level: i32| [0, 255, 510].map(|start| (3 * level - start).clamp(0, 255) as u8);
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width.into(), height.into());
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette((0..256).flat_map(glow).collect::<Vec<_>>());
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&plate.iter().map(|cell| (cell * 255.0) as u8).collect::<Vec<_>>())?;
    writer.finish()?;
    output.file().write_all(&bytes)?;
    Ok(output.commit()?)
}
