//! A link over the rank's endpoint, and its setting up.

use std::{
    io,
    os::fd::BorrowedFd,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::TryFutureExt;
use tokio::{sync::Notify, time::timeout};

use super::{Fabric, route::Token, router::Router};
use crate::{
    memory::{Region, Span, View},
    transport::{
        BufferTag, Capabilities, Inbox, Link, MIN_MSG_SIZE, Meeting, Polling, Sleep, Submitted, Ticket,
        control::ControlConnection, corrupt, hung_up,
    },
    wire::{Wire, wire_struct},
};

/// How long a link that has ended waits for the provider to give the user's memory back. One that knows of the death
/// does so at once, and one that does not never will.
const LINGER: Duration = Duration::from_millis(50);
/// The finest wait that a tokio timer has.
const SETUP_STEP: Duration = Duration::from_millis(1);

wire_struct! {
    struct Introduction {
        pub provider: String,
        pub name: Vec<u8>,
        pub token: Token,
        pub max_msg_size: usize,
    }
}

pub struct OfiLink {
    fabric: Arc<Fabric>,
    token: Token,
    capabilities: Capabilities,
    control: ControlConnection,
    /// When the link was found to have ended, and why.
    end: Option<(Instant, io::Error)>,
}

impl OfiLink {
    pub async fn open(fabric: Arc<Fabric>, meeting: &mut Meeting) -> io::Result<Self> {
        let (provider, max_msg_size) = (fabric.facts.name.clone(), fabric.limits.max_msg_size);
        if !fabric.facts.reaches_other_hosts && !meeting.is_within_host()? {
            return Err(io::Error::other(format!("the provider `{provider}` reaches no other host")));
        }
        let control = meeting.control()?;
        let (token, name) = fabric.with_open(|router| router.add_route(meeting.peer()))?;
        let mut link = Self { capabilities: super::capabilities(max_msg_size), fabric, token, control, end: None };

        if !link.fabric.facts.reaches_other_hosts {
            link.fabric.in_process.register(&name);
        }
        let ours = Introduction { provider, name, token, max_msg_size };
        let theirs = Introduction::from_bytes(&meeting.exchange(&ours.to_bytes()).await?);
        let theirs = theirs.ok().filter(|theirs| theirs.max_msg_size >= MIN_MSG_SIZE);
        let theirs = theirs.ok_or_else(|| corrupt("its introduction is malformed"))?;
        if theirs.provider != ours.provider {
            return Err(io::Error::other(format!(
                "rank {} has the provider `{}` and rank {} has `{}`; give them the same FI_PROVIDER",
                meeting.rank(),
                ours.provider,
                meeting.peer(),
                theirs.provider,
            )));
        }
        link.capabilities = super::capabilities(max_msg_size.min(theirs.max_msg_size));
        link.fabric.in_process.hold(&theirs.name);
        link.fabric.with_open(|router| router.connect_route(token, &theirs.name, theirs.token))?;
        // Neither sends before the other has its address, which some providers need to take a message.
        meeting.exchange(&[]).await?;
        link.prove_the_fabric(meeting).await?;
        link.with((), |router| router.route(token).is_open = true);
        Ok(link)
    }

    /// Passes a packet each way. TCP may reach a peer that the fabric does not, and then a send waits for ever.
    async fn prove_the_fabric(&mut self, meeting: &mut Meeting) -> io::Result<()> {
        let (fabric, token, peer) = (&*self.fabric, self.token, meeting.peer());
        // One end goes first, so that a provider with connections has no two crossing.
        let goes_first = meeting.rank() < peer;
        let (mut has_sent, mut has_heard, greeted) = (false, false, Notify::new());
        let mut step = |router: &mut Router| {
            if router.advance() {
                // Some of that may be for other links, whose executor sleeps.
                fabric.bell.ring();
            }
            has_heard = has_heard || router.take_greeting(token);
            has_sent = has_sent || (goes_first || has_heard) && router.send_frame(token, &[], &Span::default().view());
            if has_sent && has_heard {
                greeted.notify_one();
            }
            router.route(token).failure.take().map_or(Ok(()), Err)
        };
        let unreached = |_| {
            io::Error::other(format!(
                "the provider `{}` did not reach rank {peer} in {:?}, though TCP does; \
                 check its interface, and that no firewall is in between",
                fabric.facts.name, fabric.setup_timeout
            ))
        };
        // A packet moves only while its endpoint is driven, so that goes on until both ranks have theirs.
        let mut passed = pin!(meeting.pass(timeout(fabric.setup_timeout, greeted.notified()).map_err(unreached)));
        loop {
            fabric.with_open(&mut step)?;
            if let Ok(outcome) = timeout(SETUP_STEP, &mut passed).await {
                return outcome;
            }
        }
    }

    fn send_frame(&self, header: &[u8], payload: &View) -> Submitted {
        let is_taken = self.end.is_none() && self.with(false, |router| router.send_frame(self.token, header, payload));
        if is_taken { Submitted::Done } else { Submitted::Busy }
    }

    /// Runs `work`, or returns `closed` if the rank has left.
    fn with<T>(&self, closed: T, work: impl FnOnce(&mut Router) -> T) -> T {
        self.fabric.lock().as_mut().map_or(closed, work)
    }
}

impl Link for OfiLink {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn inject(&mut self, header: &[u8], payload: &[u8], _: Option<Ticket>) -> Submitted {
        self.send_frame(header, &payload.into())
    }

    fn submit(&mut self, header: &[u8], payload: Span, _: Ticket) -> Submitted {
        self.send_frame(header, &payload.view())
    }

    fn post_buffer(&mut self, header: &[u8], destination: Region) -> Result<BufferTag, Region> {
        match self.fabric.lock().as_mut().filter(|_| self.end.is_none()) {
            Some(router) => router.post_buffer(self.token, header, destination),
            None => Err(destination),
        }
    }

    fn submit_to(&mut self, buffer: BufferTag, payload: Span, ticket: Ticket) -> Submitted {
        let is_taken =
            self.end.is_none() && self.with(false, |router| router.send_fragment(self.token, buffer, payload, ticket));
        if is_taken { Submitted::Later } else { Submitted::Busy }
    }

    fn dismiss(&mut self) {
        self.control.dismiss();
    }

    fn flush(&mut self, _: &mut dyn Inbox) -> usize {
        0
    }

    fn is_flushed(&self) -> bool {
        true
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> io::Result<usize> {
        let (mut router, token) = (self.fabric.lock(), self.token);
        let router = router.as_mut().ok_or_else(hung_up)?;
        if self.end.is_none()
            && let Some(cause) = router.route(token).failure.take().or_else(|| self.control.end())
        {
            // The provider may notice first that the peer has closed its end.
            self.control.check();
            let cause = self.control.end().unwrap_or(cause);
            self.end = Some((Instant::now(), cause));
            router.drain();
            router.cancel_buffers(token);
        }
        let moved = router.deliver(token, inbox);
        let has_lent_memory = router.route(token).has_lent_memory();
        match self.end.take_if(|(since, _)| moved == 0 && (!has_lent_memory || since.elapsed() > LINGER)) {
            Some((_, cause)) => Err(cause),
            None if self.end.is_some() => {
                // It stays listed for as long as its route has failed.
                router.route(token).failure.get_or_insert_with(hung_up);
                router.list(token);
                Ok(moved)
            }
            None => Ok(moved),
        }
    }

    fn polling(&self) -> Polling {
        Polling::SharedQueue
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.control.descriptor())
    }

    fn signalled(&mut self) {
        self.control.check();
    }

    fn arm(&mut self) -> Sleep {
        // The shared queue has checked that no link has news.
        Sleep::UntilReadable
    }
}

impl Drop for OfiLink {
    fn drop(&mut self) {
        self.with((), |router| router.remove_route(self.token));
    }
}
