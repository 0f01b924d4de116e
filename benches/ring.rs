//! Joins, passes 300 messages round a ring, and leaves. `benches/peers/scale` times it beside `peers/ring.c`.

#[tokio::main(flavor = "current_thread")]
async fn main() -> allhands::Result<()> {
    let world = allhands::join_or_spawn(4).await?;
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for len in 0..300 {
        assert_eq!(world.sendrecv(next, previous, 0, vec![rank as u32; len]).await?[..], vec![previous as u32; len]);
    }
    world.shutdown().await
}
