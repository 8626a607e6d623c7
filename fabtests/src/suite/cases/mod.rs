//! The cases, one file per topic.

mod address;
mod alias;
mod arguments;
mod atomic;
mod atomic_model;
mod attribute;
mod batch;
mod binding;
mod cancel;
mod completion;
mod connection;
mod counter;
mod datagram;
mod delivery;
mod domains;
mod encryption;
mod endpoint;
mod event;
mod fault;
mod flood;
mod getinfo;
mod gpu;
mod gpu_lifetime;
mod guest;
mod host;
mod inline;
mod interface;
mod lane;
mod leaving;
mod lifetime;
mod matching;
mod message;
mod multi_recv;
mod named_av;
mod naming;
mod order;
mod peek;
mod peer_loss;
mod prelude;
mod region;
mod registration;
mod removal;
mod rma;
mod route;
mod scalable;
mod scale;
mod session;
mod sets;
mod shared_context;
mod shared_domain;
mod shm;
mod silent;
mod sleeper;
mod source;
mod stall;
mod stranger;
mod thread;
mod trigger;
mod wait;

use super::Case;

pub fn all() -> impl Iterator<Item = &'static Case> {
    [
        getinfo::CASES,
        attribute::CASES,
        domains::CASES,
        alias::CASES,
        endpoint::CASES,
        binding::CASES,
        address::CASES,
        naming::CASES,
        arguments::CASES,
        message::CASES,
        matching::CASES,
        cancel::CASES,
        peek::CASES,
        multi_recv::CASES,
        completion::CASES,
        rma::CASES,
        region::CASES,
        registration::CASES,
        atomic::CASES,
        order::CASES,
        silent::CASES,
        counter::CASES,
        event::CASES,
        connection::CASES,
        datagram::CASES,
        scalable::CASES,
        shared_context::CASES,
        trigger::CASES,
        named_av::CASES,
        source::CASES,
        sets::CASES,
        wait::CASES,
        sleeper::CASES,
        thread::CASES,
        shared_domain::CASES,
        stall::CASES,
        route::CASES,
        lifetime::CASES,
        leaving::CASES,
        delivery::CASES,
        peer_loss::CASES,
        session::CASES,
        interface::CASES,
        lane::CASES,
        encryption::CASES,
        flood::CASES,
        stranger::CASES,
        guest::CASES,
        host::CASES,
        removal::CASES,
        shm::CASES,
        inline::CASES,
        scale::CASES,
        gpu::CASES,
        batch::CASES,
        gpu_lifetime::CASES,
    ]
    .into_iter()
    .flatten()
}
