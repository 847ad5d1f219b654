/* Linux maps a program into memory 64 kB at a time, so code that never runs costs memory if it lies
   between code that does. This moves the functions of each part that many sidecars never use into a
   section of their own. They are matched by name, and a pattern that is out of date only costs memory. */
SECTIONS {
  .text.mcp : { *(.text.*mcp* .text.*schemars*) }
  .text.other_stores : {
    *(.text.*sftp* .text.*russh* .text.*ssh_* .text.*nats* .text.*nkeys* .text.*webdav* .text.*quick_xml*
      .text.*azure* .text.*reqsign* .text.*3oss* .text.*..oss..* .text.*3rsa* .text.*bigint* .text.*regex*
      .text.*aho_corasick* .text.*gcloud* .text.*3gcs* .text.*..gcs..* .text.*jsonwebtoken* .text._ZN4time*)
  }
  .text.s3 : {
    *(.text.*aws_* .text.*2s3* .text.*..s3..* .text.*xmlparser* .text.*reqwest* .text.*hyper_util*
      .text.*rustls* .text.*webpki* .text.*ring_core*)
  }
  .text.encryption : {
    *(.text._ZN3age* .text.*age_core* .text.*curve25519* .text.*chacha* .text.*poly1305*)
  }
  .text.turns : { *(.text.*commit_log* .text.*datastore* .text.*supervisor*) }
  .text.other_commands : {
    *(.text.*5query* .text.*timeline* .text.*recovery* .text.*verify* .text.*rollback* .text.*indicatif*
      .text.*clap_complete* .text.*clap_mangen* .text.*gimli* .text.*addr2line*)
  }
} INSERT AFTER .text;
