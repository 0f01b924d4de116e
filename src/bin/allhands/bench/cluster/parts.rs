//! The parts of the benchmark. Each founds a cluster of its own.

use std::{collections::BTreeSet, thread, time::Duration};

use bytesize::ByteSize;

use super::{
    Result, Row,
    fleet::Fleet,
    lines::{Order, Report, now},
};

/// How long the work that follows a change is given to end. It counts as part of an arrival.
const SETTLING: Duration = Duration::from_millis(50);
/// From which a cluster grows.
const FEW: usize = 3;

/// A step that all have committed.
struct Step {
    epoch: u64,
    /// By rank.
    members: Vec<usize>,
    /// When the last of them knew.
    at: f64,
}

/// Waits for the first step that commits with `wanted` members, in an epoch after `after`.
fn step_of(fleet: &mut Fleet, wanted: usize, after: u64) -> Result<Step> {
    let mut step = Step { epoch: after, members: vec![0; wanted], at: 0.0 };
    let mut has_reported = BTreeSet::new();
    fleet.collect(wanted, &format!("a step of {wanted} members"), |member, report| match report {
        Report::Committed { epoch, size, rank, at } if size == wanted && epoch > after => {
            has_reported.insert(member).then(|| {
                (step.epoch, step.members[rank], step.at) = (step.epoch.max(epoch), member, step.at.max(at));
            })
        }
        _ => None,
    })?;
    Ok(step)
}

pub fn advance(members: usize, trials: usize) -> Result<Vec<Row>> {
    let calls =
        Fleet::found(members, &["advance"])?.collect(trials, "calls of `advance`", |_, report| match report {
            Report::Calls { agree, advance } => Some((agree, advance)),
            _ => None,
        })?;
    Ok(vec![
        Row::cost("agree", "us", calls.iter().map(|(agree, _)| agree * 1e6)),
        Row::cost("advance with no change", "us", calls.iter().map(|(_, advance)| advance * 1e6)),
        Row::cost("advance over agree", "x", calls.iter().map(|(agree, advance)| advance / agree)),
    ])
}

pub fn restart(members: usize, trials: usize) -> Result<Vec<Row>> {
    let mut fleet = Fleet::found(members, &["step"])?;
    let mut whole = step_of(&mut fleet, members, 0)?;
    let mut figures = Vec::new();
    for trial in 0..trials {
        thread::sleep(SETTLING);
        let (victim, killed) = (whole.members[trial % members], now());
        fleet.kill(victim)?;
        let survivors = step_of(&mut fleet, members - 1, whole.epoch)?;

        thread::sleep(SETTLING);
        let from = now();
        fleet.start(victim, &["step"])?;
        whole = step_of(&mut fleet, members, survivors.epoch)?;
        let middle = whole.at + SETTLING.as_secs_f64();
        let to = middle + (middle - from);
        thread::sleep(Duration::from_secs_f64((to - now()).max(0.0)));

        fleet.order(survivors.members, Order::Gaps { from, middle, to });
        let gaps = fleet.collect(members - 1, "the gaps between steps", |_, report| match report {
            Report::Gaps { usual, before, after } => Some([usual, before - usual, after - usual]),
            _ => None,
        })?;
        let [usual, stall, noise] = [0, 1, 2].map(|index| gaps.iter().map(|it| it[index]).fold(0.0, f64::max));
        figures.push([usual, survivors.at - killed, whole.at - from, stall, noise]);
    }
    let names = [
        "a step: a small allreduce and advance",
        "from a kill to the survivors' next committed step",
        "from a start to its first committed step",
        "longest stall of the others around an arrival",
        "longest stall in as long a time with no arrival",
    ];
    let row = |(index, name)| Row::cost(name, "ms", figures.iter().map(|trial: &[f64; 5]| trial[index] * 1e3));
    Ok(names.into_iter().enumerate().map(row).collect())
}

pub fn hand_over(members: usize, state: ByteSize, trials: usize) -> Result<Vec<Row>> {
    let (holders, bytes) = (members - 1, state.as_u64().max(1).next_multiple_of(8));
    let mut fleet = Fleet::found(holders, &["hold", &bytes.to_string()])?;
    let mut epoch = step_of(&mut fleet, holders, 0)?.epoch;
    let mut figures = Vec::new();
    // By turns with one plain message to a process that is as new, which is what its link carries.
    for turn in 0..2 * trials {
        fleet.start(holders, &["receive", &bytes.to_string(), "--plain"][..2 + turn % 2])?;
        figures.extend(fleet.collect(1, "`hand_over`", |_, report| match report {
            Report::Received { seconds, share } => Some((bytes as f64 / seconds / 1e9, share)),
            _ => None,
        })?);
        fleet.order([holders], Order::Leave {});
        epoch = step_of(&mut fleet, holders, epoch)?.epoch;
        fleet.await_exits(holders)?;
    }
    let (pairs, _) = figures.as_chunks::<2>();
    Ok(vec![
        Row::speed(format!("hand_over of {state} from {holders} holders"), "GB/s", pairs.iter().map(|it| it[0].0)),
        Row::speed("hand_over over one send to a newcomer", "x", pairs.iter().map(|[ours, plain]| ours.0 / plain.0)),
        Row::cost("most that a holder sent over its fair share", "x", pairs.iter().map(|it| it[0].1)),
    ])
}

pub fn growth(many: usize, trials: usize) -> Result<Vec<Row>> {
    let await_starts = |fleet: &mut Fleet, count| {
        fleet.collect(count, "members to start", |_, report| matches!(report, Report::Started {}).then_some(()))
    };
    let mut fleet = Fleet::found(FEW, &["follow"])?;
    await_starts(&mut fleet, FEW)?;
    fleet.order(0..FEW, Order::Join {});
    let mut small = step_of(&mut fleet, FEW, 0)?;
    let mut figures = Vec::new();
    for _ in 0..trials {
        // Starting processes one by one would spread their arrivals.
        (FEW..many).try_for_each(|member| fleet.start(member, &["follow"]))?;
        await_starts(&mut fleet, many - FEW)?;
        let (joined, first) = (now(), small.epoch);
        fleet.order(FEW..many, Order::Join {});
        let large = step_of(&mut fleet, many, first)?;

        thread::sleep(SETTLING);
        let left = now();
        fleet.order(FEW..many, Order::Leave {});
        small = step_of(&mut fleet, FEW, large.epoch)?;
        fleet.await_exits(FEW)?;
        let epochs = [large.epoch - first, small.epoch - large.epoch].map(|count| count as f64);
        figures.push([(large.at - joined) * 1e3, epochs[0], (small.at - left) * 1e3, epochs[1]]);
    }
    let (up, down) = (format!("growth from {FEW} to {many} members"), format!("back to {FEW} by leave"));
    let rows = [(&up, "ms"), (&up, "epochs"), (&down, "ms"), (&down, "epochs")].into_iter().enumerate();
    Ok(rows.map(|(index, (name, unit))| Row::cost(name, unit, figures.iter().map(|trial| trial[index]))).collect())
}
