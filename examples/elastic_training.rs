//! Data-parallel training that goes on while workers are killed, leave, and are added.
//!
//! A step counts only if it commits on all workers, and one that joins gets the weights from the rest. Started by hand, this
//! runs three workers. `kill -9` one, and it is started again. After a plain `kill` it finishes its step and leaves.
//!
//! ```text
//! cargo run --release --example elastic_training [STEPS]
//! ```

#[path = "gradient_allreduce/model.rs"]
mod model;

use std::{
    env,
    error::Error,
    process::{self, ExitCode},
    time::Duration,
};

use allhands::{Epoch, Launcher, Restart, op};
use fastrand::Rng;
use futures::FutureExt;
use tokio::signal::unix::{SignalKind, signal};

use self::model::{Batch, Layer};

const WIDTHS: [usize; 4] = [2, 24, 24, model::SPIRALS];
const POINTS_PER_WORKER: usize = 32;
const LEARNING_RATE: f32 = 0.05;
/// Stands for the work of a larger model, and leaves you time to kill a worker.
const STEP_TIME: Duration = Duration::from_millis(10);
const STEPS_PER_REPORT: u64 = 50;

/// What every worker holds, and so all that a newcomer needs. It lasts for as long as one worker does.
#[derive(Clone)]
struct State {
    step: u64,
    layers: Vec<Layer>,
}

#[tokio::main(flavor = "current_thread")]
async fn work(steps: u64) -> Result<(), Box<dyn Error>> {
    let cluster = allhands::join_cluster().await?;
    let mut terminate = signal(SignalKind::terminate())?;
    println!("{} has joined, as process {}", cluster.name(), process::id());

    let mut random = Rng::new();
    let layers = WIDTHS.windows(2).map(|widths| Layer::new(widths[0], widths[1], &mut Rng::with_seed(0))).collect();
    let (mut epoch, mut state) = (cluster.epoch(), State { step: 0, layers });
    loop {
        let outcome = train(&epoch, state.clone(), &mut random).await;
        match &outcome {
            // Leaving takes the place of `advance`, after a step that has gone well. So the others lose no work.
            Ok(next) if next.step > steps || terminate.recv().now_or_never().is_some() => break,
            Ok(_) => {}
            Err(error) => eprintln!("{} will repeat a step: {error}", cluster.name()),
        }
        let (committed, next) = cluster.advance(outcome.is_ok()).await?;
        if committed {
            state = outcome?;
            if state.step % STEPS_PER_REPORT == 0 || state.step == steps {
                println!("{}, {} workers, {}", cluster.name(), epoch.members.len(), state.report());
            }
        }
        epoch = next;
    }
    cluster.leave().await?;
    println!("{} has left", cluster.name());
    Ok(())
}

/// One step, on a copy of the state, since it may not commit.
async fn train(epoch: &Epoch, mut state: State, random: &mut Rng) -> allhands::Result<State> {
    // These send nothing unless there is a newcomer.
    state.step = epoch.hand_over([state.step]).await?[0] + 1;
    for layer in &mut state.layers {
        layer.weights = epoch.hand_over(&layer.weights).await?.to_vec();
    }

    tokio::time::sleep(STEP_TIME).await;
    let batch = Batch::random(POINTS_PER_WORKER, random);
    let activations = model::forward(&state.layers, &batch);
    let (_, mut errors) = model::loss(&activations[state.layers.len()], &batch);
    let rate = LEARNING_RATE / (POINTS_PER_WORKER * epoch.world.size()) as f32;
    for (layer, inputs) in state.layers.iter_mut().zip(&activations).rev() {
        let mut gradient = vec![0.0; layer.weights.len()];
        errors = layer.backward(inputs, &errors, &mut gradient);
        layer.descend(&epoch.world.allreduce(gradient, op::Sum).await?, rate);
    }
    Ok(state)
}

impl State {
    /// The same on every worker: the loss on a fixed batch, and a checksum.
    fn report(&self) -> String {
        let unseen = Batch::random(300, &mut Rng::with_seed(0));
        let (loss, _) = model::loss(&model::forward(&self.layers, &unseen)[self.layers.len()], &unseen);
        let bytes = Vec::from_iter(self.layers.iter().flat_map(|layer| &layer.weights).flat_map(|it| it.to_le_bytes()));
        format!("step {}, loss {loss:.3}, weights {}", self.step, &blake3::hash(&bytes).to_hex()[..8])
    }
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let steps = env::args().nth(1).map_or(Ok(2000), |it| it.parse()).map_err(|_| "give a number of steps")?;
    if env::var_os("ALLHANDS_SEEDS").is_some() {
        return work(steps).map(|()| ExitCode::SUCCESS);
    }
    // As `allhands run -n 3 --restart=on-failure`.
    let launcher = Launcher::new(env::current_exe()?, env::args_os().skip(1)).ranks(3).restart(Restart::OnFailure);
    Ok(launcher.run()?.into())
}
