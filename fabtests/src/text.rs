//! Small conversions to and from text.

/// One kibibyte.
pub const KIB: usize = 1 << 10;
/// One mebibyte.
pub const MIB: usize = 1 << 20;

const UNITS: [(&str, usize); 3] = [("GiB", 1 << 30), ("MiB", MIB), ("KiB", KIB)];

/// Writes a size in the largest unit that divides it.
pub fn format_size(size: usize) -> String {
    let fits = |&(_, scale): &(&str, usize)| size >= scale && size.is_multiple_of(scale);
    let (unit, scale) = UNITS.into_iter().find(fits).unwrap_or(("B", 1));
    format!("{} {unit}", size / scale)
}

/// Makes `text` fit for an XML attribute or element.
pub fn escape_xml(text: &str) -> String {
    let escape = |c: char| match c {
        '<' | '>' | '&' | '"' | '\n' => format!("&#{};", u32::from(c)),
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_size_reads_back() {
        for size in [0, 8, 1025, 64 * KIB, 3 * MIB, 4 << 30] {
            assert_eq!(weft_fabric::settings::size(&format_size(size)), Ok(size));
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "k", "-1", "8x", "99999999999999g"] {
            assert!(weft_fabric::settings::size(text).is_err(), "{text}");
        }
    }
}
