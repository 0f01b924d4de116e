//! Slurm's folded lists of hosts.

/// A job has no more ranks than this, so a list that is longer is no job's.
const MOST_HOSTS: usize = 1 << 16;
/// The limit of DNS.
const LONGEST_NAME: usize = 253;

/// The hosts of a list such as `n[001,007-015],gpu2`, in its order. `None` if it is malformed or too long.
pub fn unfold(mut list: &str) -> Option<Vec<String>> {
    // `stems` are the hosts of the current item, as far as it has been read.
    let (mut hosts, mut stems) = (Vec::new(), vec![String::new()]);
    loop {
        let (text, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        stems = combine(&stems, &[text.into()], MOST_HOSTS - hosts.len())?;
        if let Some(rest) = rest.strip_prefix('[') {
            let (ranges, rest) = rest.split_once(']')?;
            stems = combine(&stems, &numbers(ranges)?, MOST_HOSTS - hosts.len())?;
            list = rest;
        } else {
            hosts.extend(stems.splice(.., [String::new()]));
            let Some(rest) = rest.strip_prefix(',') else { return Some(hosts) };
            list = rest;
        }
    }
}

/// Each stem with each ending, unless that makes more than `most`.
fn combine(stems: &[String], endings: &[String], most: usize) -> Option<Vec<String>> {
    let pairs = stems.iter().flat_map(|stem| endings.iter().map(move |ending| format!("{stem}{ending}")));
    let names = pairs.map(|name| Some(name).filter(|name| name.len() <= LONGEST_NAME));
    (stems.len() * endings.len() <= most).then(|| names.collect())?
}

/// From `001,007-015`. Each is as wide as the start of its range.
fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) = (first.len(), first.parse::<u64>().ok()?, last.parse::<u64>().ok()?);
        if width > LONGEST_NAME || last.checked_sub(first)? >= (MOST_HOSTS - numbers.len()) as u64 {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_keep_their_order_their_zeros_and_their_suffix() {
        for (list, hosts) in [
            ("node0", "node0"),
            ("gpu2,n[9-11]", "gpu2 n9 n10 n11"),
            ("n[007,001-002],gpu2", "n007 n001 n002 gpu2"),
            ("a-b[09-10]-ib,c", "a-b09-ib a-b10-ib c"),
            ("rack[3-4]n[01-02]", "rack3n01 rack3n02 rack4n01 rack4n02"),
        ] {
            assert_eq!(unfold(list).unwrap().join(" "), hosts);
        }
    }

    #[test]
    fn a_broken_or_endless_list_gives_no_host() {
        let (brackets, zeros) = ("[".repeat(1 << 20), format!("n[{}]", "0".repeat(1 << 20)));
        for list in ["n[1-4", "n[]", "n[-4]", "n[4-1]", "n[a-c]", "n[[1]]", &brackets, &zeros] {
            assert_eq!(unfold(list), None);
        }
        for list in ["n[0-99999999999999999999999999]", "n[0-99999999999]", "r[0-999]n[0-999]", "n[1-65536],x"] {
            assert_eq!(unfold(list), None);
        }
    }
}
