//! A job that hangs by a common mistake, and says why.
//!
//! Rank 2 waits for a message that rank 1 sends only after a collective, which rank 2 has yet to call. A watchdog on
//! rank 0 prints the report. `allhands inspect` prints the same for any job, with no watchdog.
//!
//! ```text
//! cargo run --release --example deadlock
//! ```

use std::{error::Error, time::Duration};

use allhands::{Communicator, op::Sum};

async fn flawed_step(world: &Communicator) -> allhands::Result<()> {
    const CHECKPOINT: u64 = 7;
    if world.rank() == 2 {
        world.recv(1, CHECKPOINT).await?;
    }
    world.scope("loss").allreduce([1.0f32], Sum).await?;
    if world.rank() == 1 {
        world.send(2, CHECKPOINT, "weights").await?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let world = allhands::join_or_spawn(4).await?;
    let watchdog = async {
        if world.rank() == 0 {
            tokio::time::sleep(Duration::from_secs(1)).await;
            println!("{}", world.diagnose().await?);
            // This fails what every rank is stuck in.
            return world.shrink().await.map(Some);
        }
        allhands::Result::Ok(None)
    };
    let (step, fresh) = tokio::join!(flawed_step(&world), watchdog);
    if step.is_ok() {
        return Err("the step was meant to hang; it needs three ranks or more".into());
    }
    if fresh?.is_none() {
        world.shrink().await?;
    }
    Ok(world.shutdown().await?)
}
