mod consumers;
mod dead_letters;
mod publishers;
mod queue_types;
mod queues;
mod retries;
mod routing;
mod wire;
