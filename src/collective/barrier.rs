//! Dissemination: in round k each rank signals the rank 2^k ahead, and waits for the one 2^k behind.

use super::{Call, call::finish, doubling};
use crate::Result;

pub async fn barrier(call: &Call) -> Result<()> {
    for distance in doubling(call.size()) {
        finish([call.send_copy(call.ahead(distance), &[]), call.receive(call.behind(distance))]).await?;
    }
    Ok(())
}
