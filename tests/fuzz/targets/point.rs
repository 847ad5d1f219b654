#![no_main]

swamp_sidecar_fuzz::target!();
