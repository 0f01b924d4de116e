//! A multi-layer perceptron and its data. Nothing here communicates.

use std::f32::consts::TAU;

use fastrand::Rng;

pub const SPIRALS: usize = 3;

/// One row for each point of a batch.
pub type Rows = Vec<Vec<f32>>;

/// Points in the plane, and the spiral that each lies on.
pub struct Batch {
    points: Rows,
    labels: Vec<usize>,
}

impl Batch {
    pub fn random(len: usize, random: &mut Rng) -> Self {
        let point = |_| {
            let (label, radius) = (random.usize(..SPIRALS), 0.3 + 2.0 * random.f32());
            let angle = TAU * label as f32 / SPIRALS as f32 + 2.0 * radius + 0.6 * random.f32();
            (vec![radius * angle.cos(), radius * angle.sin()], label)
        };
        let (points, labels) = (0..len).map(point).unzip();
        Self { points, labels }
    }
}

/// An affine map. A ReLU follows each but the last.
#[derive(Clone)]
pub struct Layer {
    inputs: usize,
    /// For each output, a weight for each input and then a bias.
    pub weights: Vec<f32>,
}

impl Layer {
    pub fn new(inputs: usize, outputs: usize, random: &mut Rng) -> Self {
        let bound = (3.0 / inputs as f32).sqrt();
        Self { inputs, weights: (0..outputs * (inputs + 1)).map(|_| bound * (2.0 * random.f32() - 1.0)).collect() }
    }

    fn apply(&self, input: &[f32]) -> impl Iterator<Item = f32> {
        let output = |unit: &[f32]| unit.iter().zip(input.iter().chain(&[1.0])).map(|(weight, x)| weight * x).sum();
        self.weights.chunks(self.inputs + 1).map(output)
    }

    /// Writes the gradient of the weights, and returns the errors of the layer before.
    pub fn backward(&self, inputs: &Rows, errors: &Rows, gradient: &mut [f32]) -> Rows {
        gradient.fill(0.0);
        let backward = |(input, errors): (&Vec<f32>, &Vec<f32>)| {
            let mut before = vec![0.0; self.inputs];
            let units = self.weights.chunks(self.inputs + 1).zip(gradient.chunks_mut(self.inputs + 1));
            for ((weights, gradient), error) in units.zip(errors) {
                gradient.iter_mut().zip(input).for_each(|(slope, x)| *slope += error * x);
                gradient[self.inputs] += error;
                before.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += error * weight);
            }
            // No error passes a ReLU that was shut.
            before.iter().zip(input).map(|(&error, &x)| if x > 0.0 { error } else { 0.0 }).collect()
        };
        inputs.iter().zip(errors).map(backward).collect()
    }

    pub fn descend(&mut self, gradient: &[f32], rate: f32) {
        self.weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= rate * slope);
    }
}

/// The inputs of each layer, and then the outputs of the last.
pub fn forward(layers: &[Layer], batch: &Batch) -> Vec<Rows> {
    let mut activations = vec![batch.points.clone()];
    for (index, layer) in layers.iter().enumerate() {
        let floor = if index + 1 < layers.len() { 0.0 } else { f32::NEG_INFINITY };
        let outputs = activations[index].iter().map(|input| layer.apply(input).map(|x| x.max(floor)).collect());
        activations.push(outputs.collect());
    }
    activations
}

/// The mean cross-entropy of a softmax over `outputs`, and each point's gradient with respect to them.
pub fn loss(outputs: &Rows, batch: &Batch) -> (f32, Rows) {
    let mut total = 0.0;
    let error = |(output, &label): (&Vec<f32>, &usize)| {
        let largest = output.iter().copied().fold(f32::MIN, f32::max);
        let normaliser = largest + output.iter().map(|x| (x - largest).exp()).sum::<f32>().ln();
        total += normaliser - output[label];
        output.iter().enumerate().map(|(class, x)| (x - normaliser).exp() - f32::from(class == label)).collect()
    };
    let errors = outputs.iter().zip(&batch.labels).map(error).collect();
    (total / outputs.len() as f32, errors)
}
