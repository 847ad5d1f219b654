use base::Result;
use proptest::prelude::*;

use crate::Location;

fn text(location: &Result<Location>, key: &str) -> String {
    location.as_ref().unwrap().text(key).unwrap_or_default()
}

#[test]
fn hosts_give_bucket_endpoint_and_region() {
    let arn = "arn:aws:s3:eu-west-1:123456789012:accesspoint/ap";
    for (host, bucket, endpoint, region) in [
        ("my.b", "my.b", "", ""),
        ("my.b.s3.amazonaws.com", "my.b", "", ""),
        ("b.s3.eu-west-2.amazonaws.com", "b", "", "eu-west-2"),
        ("b.localhost:9000", "b", "http://localhost:9000", "us-east-1"),
        ("b.127.0.0.1:9000", "b", "http://127.0.0.1:9000", "us-east-1"),
        ("b.fra1.digitaloceanspaces.com", "b", "https://fra1.digitaloceanspaces.com", "fra1"),
        ("b.s3.eu-003.backblazeb2.com", "b", "https://s3.eu-003.backblazeb2.com", "eu-003"),
        ("b.s3.filebase.com", "b", "https://s3.filebase.com", ""),
        ("b.s3.fr-par.scw.cloud", "b", "https://s3.fr-par.scw.cloud", "fr-par"),
        (arn, arn, "", "eu-west-1"),
    ] {
        let s3 = Location::parse(&format!("s3://{host}//a/./b%20c/"));
        assert_eq!([text(&s3, "endpoint"), text(&s3, "region")], [endpoint, region], "{host}");
        assert_eq!(s3.unwrap().to_string(), format!("s3://{bucket}/a/b c"));
    }
}

#[test]
fn an_endpoint_keeps_its_spelling_and_a_local_one_gets_http() {
    for (given, kept) in [
        ("HTTP://Host:9000/", "HTTP://Host:9000/"),
        ("10.0.0.7:9000", "http://10.0.0.7:9000"),
        ("nas.local", "http://nas.local"),
        ("s3.example.org", "s3.example.org"),
    ] {
        assert_eq!(text(&Location::parse(&format!("s3://b/p?endpoint={given}")), "endpoint"), kept);
    }
}

#[test]
fn options_survive_a_round_trip_and_secrets_do_not() {
    let key = "+".repeat(42) + "A=";
    let location = Location::parse(&format!(
        "s3://b/p?endpoint=https://h:1&region=r&force-path-style=false&skipVerify=true&concurrency=3\
         &sign-payload=false&requireContentMD5=0&storageClass=X&partSize=6000000&sseCustomerKey={key}"
    ))
    .unwrap();
    assert_eq!(location.secrets().pop().unwrap().1.unwrap().expose(), &key);
    let settings = location.public_settings();
    assert!(settings.contains(&("part-size", 6_000_000.into())) && settings.len() == 9);
    assert!(settings.contains(&("sign-payload", false.into())));
    let again = Location::parse(&location.url()).unwrap();
    assert_eq!(again.public_settings(), settings);
    assert!(again.secrets().iter().all(|(_, value)| value.is_none()));
    assert!(!format!("{location} {location:?}").contains("++"));
}

#[test]
fn a_bad_url_is_refused_with_its_cause() {
    for (url, cause) in [
        ("", "empty"),
        ("s3://", "bucket required"),
        ("gs:///p", "bucket required"),
        ("file://", "path required"),
        ("file://./p", "absolute"),
        ("s3:/b/p", "needs ://"),
        ("s3//b/p", "needs ://"),
        ("gcp://b/p", "unknown replica type"),
        ("s3://b/p&sseCustomerKey=hunter2", "credentials"),
        ("b/p?sseCustomerKey=hunter2", "credentials"),
        ("s3://id:hunter2/x@b/p", "credentials"),
        ("s3://127.0.0.1:9000/b", "invalid bucket name"),
        ("s3://b/p?endpoint=http://id:hunter2@h", "password"),
        ("s3://b/p?endpoint=ftp://h", "invalid endpoint"),
        ("s3://b/p?endpont=http://h", "endpont"),
        ("s3://b/p?skipVerify=maybe", "true or false"),
        ("s3://b/p?partSize=1024", "part-size"),
        ("s3://b/p?sseCustomerKey=hunter2", "32 bytes"),
    ] {
        let message = Location::parse(url).unwrap_err().message;
        assert!(message.contains(cause) && !message.contains("hunter2"), "{url}: {message}");
    }
}

proptest! {
    #[test]
    fn any_path_survives_a_round_trip(path in "[a-z:?#%&=@+ é]{1,8}(/[a-z:?#%&=@+ é]{1,8}){0,2}") {
        for root in ["s3://b?endpoint=http://h:1", "gs://b?endpoint=http://h:1", "/data"] {
            let location = Location::parse(root).unwrap().join(&path);
            prop_assert_eq!(Location::parse(&location.url()).unwrap(), location);
        }
    }

    #[test]
    fn no_text_causes_a_panic(text in "(s3://|gs://|file://|s3://arn:)?\\PC{0,24}(\\.s3\\.x\\.scw\\.cloud)?") {
        Location::parse(&text).ok();
    }
}
