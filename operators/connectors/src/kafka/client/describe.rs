//! Asks the brokers for a topic's id, which `rdkafka` has no safe call for.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::time::Duration;

use differential_deltalake_core::error::{Result, error};
use rdkafka::ClientContext;
use rdkafka::bindings::*;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode;

/// A pointer that librdkafka has given out, and the call that gives it back.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the pointer came from the constructor that belongs to this destructor, and is not used again.
            unsafe { self.1(self.0) }
        }
    }
}

/// The topic's id and its number of partitions, or the brokers' error. `is_waiting` can end the wait with its own.
pub fn describe(
    client: &Client<impl ClientContext>,
    topic: &str,
    timeout: Duration,
    is_waiting: impl Fn() -> Result<()>,
) -> Result<Result<(String, usize), RDKafkaErrorCode>> {
    let name =
        CString::new(topic).map_err(|cause| error!(Options(cause), "the topic's name is invalid; correct it"))?;
    let (client, mut names, mut why) = (client.native_ptr(), [name.as_ptr()], [0; 256]);
    // SAFETY: the client outlives this call, and librdkafka copies the name and the options. Each result is read only
    // while its event lives, and only after the event and the topic have been found to have no error.
    unsafe {
        let queue = Owned(rd_kafka_queue_new(client), rd_kafka_queue_destroy);
        let topics =
            Owned(rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), 1), rd_kafka_TopicCollection_destroy);
        let options = rd_kafka_AdminOptions_new(client, rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
        let options = Owned(options, rd_kafka_AdminOptions_destroy);
        rd_kafka_AdminOptions_set_request_timeout(options.0, timeout.as_millis() as i32, why.as_mut_ptr(), why.len());
        rd_kafka_DescribeTopics(client, topics.0, options.0, queue.0);
        let event = loop {
            let event = Owned(rd_kafka_queue_poll(queue.0, 50), rd_kafka_event_destroy);
            if !event.0.is_null() {
                break event;
            }
            is_waiting()?;
        };
        let (result, code, mut count) =
            (rd_kafka_event_DescribeTopics_result(event.0), rd_kafka_event_error(event.0), 0);
        if result.is_null() || code != rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR {
            return Ok(Err(code.into()));
        }
        let described = rd_kafka_DescribeTopics_result_topics(result, &mut count);
        if count != 1 {
            return Ok(Err(RDKafkaErrorCode::UnknownTopic));
        }
        let (error, id) = (rd_kafka_TopicDescription_error(*described), rd_kafka_TopicDescription_topic_id(*described));
        if !error.is_null() {
            return Ok(Err(rd_kafka_error_code(error).into()));
        }
        rd_kafka_TopicDescription_partitions(*described, &mut count);
        Ok(Ok(match (rd_kafka_Uuid_most_significant_bits(id), rd_kafka_Uuid_least_significant_bits(id)) {
            (0, 0) => (String::new(), count),
            (high, low) => (format!("{high:016x}{low:016x}"), count),
        }))
    }
}
