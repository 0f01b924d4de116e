//! Heat spreads over a plate that a grid of ranks shares. Each step, they exchange the edges of their tiles.
//!
//! Rows and columns travel straight between the tiles, by layouts. The result has the very bits of one rank's.
//!
//! ```text
//! cargo run --release --example halo_exchange
//! ```

use std::{error::Error, mem, ops::Range};

use allhands::{Communicator, Data, Layout, Rank};

const SIDE: usize = 240;
const STEPS: usize = 200;

/// Some rows and columns of the plate, with a halo of one cell all round. Outside the plate that stays cold.
struct Tile {
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Tile {
    /// The tile of `rank` in a grid that is as square as `size` allows, and its neighbours: up, down, left and right.
    fn of(rank: Rank, size: usize) -> (Self, [Option<Rank>; 4]) {
        let down = (1..=size.isqrt()).rfind(|&down| size.is_multiple_of(down)).unwrap_or(1);
        let across = size / down;
        let (row, column) = (rank / across, rank % across);
        let share = |index: usize, count: usize| index * SIDE / count..(index + 1) * SIDE / count;
        let neighbours = [
            (row > 0).then(|| rank - across),
            (row + 1 < down).then(|| rank + across),
            (column > 0).then(|| rank - 1),
            (column + 1 < across).then(|| rank + 1),
        ];
        (Self { rows: share(row, down), columns: share(column, across) }, neighbours)
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows.len() + 2, self.columns.len() + 2]
    }

    /// The line of cells along one side, `depth` from the border: 0 is the halo, and 1 this tile's own edge.
    fn line(&self, side: usize, depth: usize) -> allhands::Result<Layout> {
        let (shape, axis) = (self.shape(), side / 2);
        let (mut start, mut extent) = ([1, 1], shape.map(|len| len - 2));
        (start[axis], extent[axis]) = (if side.is_multiple_of(2) { depth } else { shape[axis] - 1 - depth }, 1);
        Layout::subarray(&shape, &start, &extent)
    }

    fn interior(&self) -> allhands::Result<Layout> {
        Layout::subarray(&self.shape(), &[1, 1], &[self.rows.len(), self.columns.len()])
    }

    /// Cold, but for a hot disc off the centre.
    fn start(&self) -> allhands::Result<Vec<f64>> {
        let is_hot = |row: usize, column: usize| row.abs_diff(100).pow(2) + column.abs_diff(130).pow(2) < 1600;
        let heat = |row| self.columns.clone().map(move |column| if is_hot(row, column) { 100.0 } else { 0.0 });
        let mut cells = vec![0.0; self.shape().iter().product()];
        self.interior()?.unpack(&Vec::from_iter(self.rows.clone().flat_map(heat)), &mut cells)?;
        Ok(cells)
    }

    fn step(&self, cells: &[f64], next: &mut [f64]) {
        let [height, width] = self.shape();
        for at in (1..height - 1).flat_map(|row| row * width + 1..(row + 1) * width - 1) {
            next[at] = 0.2 * (cells[at] + cells[at - width] + cells[at + width] + cells[at - 1] + cells[at + 1]);
        }
    }
}

/// Gives rank 0 of `world` the whole plate, row by row.
async fn simulate(world: &Communicator) -> allhands::Result<Option<Vec<f64>>> {
    let (tile, neighbours) = Tile::of(world.rank(), world.size());
    let sides = neighbours.iter().enumerate().filter_map(|(side, neighbour)| Some((side, (*neighbour)?)));
    let borders = sides.map(|(side, neighbour)| Ok((neighbour, tile.line(side, 1)?, tile.line(side, 0)?)));
    let borders = borders.collect::<allhands::Result<Vec<_>>>()?;

    let (mut cells, mut next) = (tile.start()?, tile.start()?);
    for _ in 0..STEPS {
        // Over a borrow, a send copies only its edge. So the tile is free to take the halos.
        let sends =
            Vec::from_iter(borders.iter().map(|(neighbour, edge, _)| world.send(*neighbour, 0, edge.over(&cells))));
        for (neighbour, _, halo) in &borders {
            cells = world.recv_into(*neighbour, 0, halo.over(cells)).await?.0.into_inner();
        }
        futures::future::try_join_all(sends).await?;
        tile.step(&cells, &mut next);
        mem::swap(&mut cells, &mut next);
    }

    let assemble = |parts: Vec<Data<f64>>| {
        let mut plate = vec![0.0; SIDE * SIDE];
        for (rank, part) in parts.iter().enumerate() {
            let Tile { rows, columns } = Tile::of(rank, world.size()).0;
            let place = Layout::subarray(&[SIDE; 2], &[rows.start, columns.start], &[rows.len(), columns.len()])?;
            place.unpack(part, &mut plate)?;
        }
        Ok(plate)
    };
    world.gather(0, tile.interior()?.over(cells)).await?.map(assemble).transpose()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let world = allhands::join_or_spawn(4).await?;
    let alone = world.split(world.rank(), 0).await?;
    if let Some(plate) = simulate(&world).await? {
        if simulate(&alone).await?.as_ref() != Some(&plate) {
            return Err("the result differs from that of one rank".into());
        }
        let (size, hottest) = (world.size(), plate.into_iter().fold(0.0, f64::max));
        println!("after {STEPS} steps the hottest cell has {hottest:.3} degrees, on {size} ranks as on one");
    }
    Ok(world.shutdown().await?)
}
