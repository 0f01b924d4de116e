//! Rank 0 streams a file of any size to all other ranks, with a progress bar. Each keeps its copy only if the checksum fits.
//!
//! The arguments are the file, and a directory for the copies. Without them it sends 512 MiB of noise, and keeps nothing.
//!
//! ```text
//! cargo run --release --example weight_broadcast
//! cargo run --release --example weight_broadcast model.safetensors copies
//! ```

use std::{
    env,
    error::Error,
    io::{self, Read, Seek},
    path::{Path, PathBuf},
};

use allhands::{Communicator, Data, op::Sum};
use blake3::{Hash, Hasher};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;
use tokio::{
    fs::{self, File},
    io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROOT: usize = 0;

fn noise() -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut Hasher::new().finalize_xof().take(512 << 20), &mut file)?;
    file.rewind()?;
    Ok(file.into())
}

/// Copies to the end, and then shuts `to` down. A stream that is cut is an error, never an early end.
async fn copy(mut from: impl AsyncBufRead + Unpin, mut to: impl AsyncWrite + Unpin, bar: &ProgressBar) -> Result<Hash> {
    let mut hasher = Hasher::new();
    while let bytes @ [_, ..] = from.fill_buf().await? {
        let len = bytes.len();
        hasher.update(bytes);
        to.write_all(bytes).await?;
        from.consume(len);
        bar.inc(len as u64);
    }
    to.shutdown().await?;
    Ok(hasher.finalize())
}

async fn send(world: &Communicator, path: Option<PathBuf>) -> Result<()> {
    let file = match path {
        Some(path) => File::open(&path).await.map_err(|error| format!("cannot open {}: {error}", path.display()))?,
        None => noise()?,
    };
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let bar = ProgressBar::new(file.metadata().await?.len()).with_style(style);
    let hash = copy(BufReader::with_capacity(2 << 20, file), world.broadcast_writer(), &bar).await?;
    world.broadcast(ROOT, Some(Data::from(hash.as_bytes().to_vec()))).await?;

    let copies = world.allreduce(0u32, Sum).await?;
    bar.finish_and_clear();
    println!("{copies} ranks got and checked {} bytes in {:.1?}: BLAKE3 {hash}", bar.position(), bar.elapsed());
    Ok(())
}

async fn receive(world: &Communicator, directory: Option<&Path>) -> Result<()> {
    if let Some(directory) = directory {
        fs::create_dir_all(directory).await.map_err(|error| format!("cannot make {}: {error}", directory.display()))?;
    }
    // It deletes itself on any error, so nobody loads half a model.
    let partial = directory.map_or_else(NamedTempFile::new, NamedTempFile::new_in)?;
    let found = copy(world.broadcast_reader(ROOT), File::from(partial.reopen()?), &ProgressBar::hidden()).await?;
    if found != *world.broadcast::<u8>(ROOT, None).await? {
        return Err(format!("rank {} got a file with another checksum", world.rank()).into());
    }
    if let Some(directory) = directory {
        partial.persist(directory.join(format!("weights.{}", world.rank())))?;
    }
    world.allreduce(1u32, Sum).await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [file, directory] = [1, 2].map(|index| env::args_os().nth(index).map(PathBuf::from));
    let world = allhands::join_or_spawn(4).await?;
    match world.rank() {
        ROOT => send(&world, file).await?,
        _ => receive(&world, directory.as_deref()).await?,
    }
    Ok(world.shutdown().await?)
}
