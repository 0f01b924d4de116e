//! Slurm's folded lists of hosts.

/// The first host of a list such as `n[001,007-015],gpu2`. No range is unfolded, so its length costs nothing.
pub fn first(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (text, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += text;
        let Some(rest) = rest.strip_prefix('[') else { return Some(host) };
        let (ranges, rest) = rest.split_once(']')?;
        let is_number = |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        host += ranges.split([',', '-']).next().filter(is_number)?;
        list = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_keeps_its_zeros_and_its_suffix() {
        for (list, host) in [
            ("node0", "node0"),
            ("gpu2,n[1-4]", "gpu2"),
            ("n[001,007-015],gpu2", "n001"),
            ("a-b[08-11]-ib,c", "a-b08-ib"),
            ("rack[3-4]n[01-16]", "rack3n01"),
            ("n[0-99999999999999999999999999][0-99999999999]", "n00"),
        ] {
            assert_eq!(first(list).as_deref(), Some(host));
        }
    }

    #[test]
    fn a_broken_range_gives_no_host() {
        for list in ["n[1-4", "n[]", "n[-4]", "n[a-c]", "n[[1]]", &"[".repeat(1 << 20)] {
            assert_eq!(first(list), None);
        }
    }
}
