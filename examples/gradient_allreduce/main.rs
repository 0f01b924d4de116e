//! Data-parallel training: four processes teach one neural network to tell three spirals apart.
//!
//! Each rank works out gradients on points of its own. Backpropagation yields them a layer at a time, last layer first.
//! Each layer's bucket is summed over the ranks while the next is being computed, since an operation goes on without
//! being awaited.
//!
//! ```text
//! cargo run --release --example gradient_allreduce
//! ```

mod model;

use std::{error::Error, mem};

use allhands::{Buffer, Communicator, op};
use fastrand::Rng;
use futures::future::try_join_all;

use self::model::{Batch, Layer};

/// The inputs, two hidden layers, and one output for each spiral.
const WIDTHS: [usize; 4] = [2, 96, 96, model::SPIRALS];
const STEPS: usize = 400;
const POINTS_PER_RANK: usize = 32;
const LEARNING_RATE: f32 = 0.3;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let world = allhands::join_or_spawn(4).await?;
    let mut random = Rng::with_seed(world.rank() as u64);

    // Every rank begins with the weights of rank 0.
    let mut layers: Vec<_> = WIDTHS.windows(2).map(|widths| Layer::new(widths[0], widths[1], &mut random)).collect();
    for layer in &mut layers {
        layer.weights = world.broadcast_in_place(0, mem::take(&mut layer.weights)).await?;
    }
    // Ranks on one host reduce buffers from `alloc` in place.
    let mut buckets = layers.iter().map(|layer| world.alloc(layer.weights.len())).collect::<Result<Vec<_>, _>>()?;

    let unseen = Batch::random(500, &mut random);
    let first_loss = evaluate(&world, &layers, &unseen, 0).await?;
    let mut loss = first_loss;
    for step in 1..=STEPS {
        buckets = gradients(&world, &layers, &Batch::random(POINTS_PER_RANK, &mut random), buckets).await?;
        let rate = LEARNING_RATE / (POINTS_PER_RANK * world.size()) as f32;
        layers.iter_mut().zip(&buckets).for_each(|(layer, gradient)| layer.descend(gradient, rate));
        if step % 100 == 0 {
            loss = evaluate(&world, &layers, &unseen, step).await?;
        }
    }

    // A sum has the same bits on every rank, so the copies of the model never drift apart.
    let bits: Vec<_> = layers.iter().flat_map(|layer| &layer.weights).map(|weight| weight.to_bits()).collect();
    if world.broadcast_in_place(0, bits.clone()).await? != bits {
        return Err(format!("the weights of rank {} differ from those of rank 0", world.rank()).into());
    }
    if loss.is_nan() || loss > first_loss / 4.0 {
        return Err(format!("the loss went only from {first_loss} to {loss}").into());
    }
    if world.rank() == 0 {
        println!("the loss fell, and all {} ranks hold the same {} weights", world.size(), bits.len());
    }
    Ok(world.shutdown().await?)
}

/// Fills each layer's bucket with its gradient, summed over the batches of all ranks.
async fn gradients(
    world: &Communicator,
    layers: &[Layer],
    batch: &Batch,
    buckets: Vec<Buffer<f32>>,
) -> allhands::Result<Vec<Buffer<f32>>> {
    let activations = model::forward(layers, batch);
    let (_, mut errors) = model::loss(&activations[layers.len()], batch);
    let mut sums = Vec::new();
    for ((layer, inputs), mut bucket) in layers.iter().zip(&activations).zip(buckets).rev() {
        errors = layer.backward(inputs, &errors, &mut bucket);
        // Not awaited yet. Calls pair up by their order, which is the same on every rank.
        sums.push(world.allreduce(bucket, op::Sum));
    }
    try_join_all(sums.into_iter().rev()).await
}

/// The mean loss over the batches of all ranks.
async fn evaluate(world: &Communicator, layers: &[Layer], batch: &Batch, step: usize) -> allhands::Result<f32> {
    let (loss, _) = model::loss(&model::forward(layers, batch)[layers.len()], batch);
    let loss = world.allreduce(loss, op::Sum).await? / world.size() as f32;
    if world.rank() == 0 {
        println!("step {step:>3}: loss {loss:.3}");
    }
    Ok(loss)
}
