//! A request whose body has arrived, and the slow work on it, which is done off the thread that serves the streams.

use std::sync::Arc;

use axum::extract::Request;
use celer::{ListedModel, Task};
use tokio::sync::OwnedSemaphorePermit;

use crate::access::Client;
use crate::ask::Ask;
use crate::body::{self, Upload};
use crate::budget::Reservation;
use crate::connection::{Activity, Working};
use crate::error::{Error, Result};
use crate::field::Field;
use crate::record::Record;
use crate::service::Service;
use crate::shared::Shared;

pub(crate) struct Incoming {
    pub(crate) shared: Arc<Shared>,
    record: Arc<Record>,
    /// The bytes and their reservation outlive a client that hangs up, until the work on them has stopped.
    upload: Arc<(Upload, Reservation)>,
    client: Client,
    working: Working,
    /// Its place among the requests that are being prepared.
    _place: OwnedSemaphorePermit,
}

impl Incoming {
    pub(crate) async fn read(shared: Arc<Shared>, request: Request) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let client = head.extensions.remove::<Client>().unwrap_or_default();
        let (activity, record) = (head.extensions.remove::<Arc<Activity>>())
            .zip(head.extensions.remove::<Arc<Record>>())
            .ok_or_else(|| Error::internal("the request has no connection"))?;
        let mut reservation = shared.budget.uploads.empty_reservation();
        let upload =
            body::read(body, shared.budget.body_bytes, &mut reservation, shared.options.stall_timeout)
                .await?;
        let (working, place) = (activity.work(), shared.enter()?);
        Ok(Self { shared, record, upload: (upload, reservation).into(), client, working, _place: place })
    }

    /// Parses the body and works on it, within an allowance of memory.
    pub(crate) async fn with_body<T: Send + 'static>(
        &self,
        work: impl Fn(&Ask) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let (held, client) = (self.upload.clone(), self.client);
        let task = move || {
            let (upload, _reservation) = &*held;
            work(&Ask { body: Field::root(&upload.parse()?), bytes: &upload.bytes, client })
        };
        let upload = &self.upload.0;
        self.shared.budget.workers.run(upload.bytes.len(), upload.expected_cost(), task).await
    }

    /// The same, with the request's model.
    pub(crate) async fn with_service<T: Send + 'static>(
        &self,
        service: &Arc<Service>,
        work: impl Fn(&Ask, &Service) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let service = service.clone();
        self.with_body(move |ask| work(ask, &service)).await
    }

    /// The model that the body names. Nothing of the parsed body is kept, since the model may take long to load.
    pub(crate) async fn model(&self, task: Option<Task>) -> Result<ListedModel> {
        let name =
            self.with_body(|ask| Ok(ask.body.get("model").optional::<&str>()?.map(str::to_owned))).await?;
        self.shared.find(name.as_deref(), task).await
    }

    /// Waits until the model is loaded.
    pub(crate) async fn service(&self, model: &ListedModel) -> Result<Arc<Service>> {
        Service::of(model, self.shared.clone(), self.record.clone()).await.map(Arc::new)
    }

    /// Gives up the body and the place. The connection still counts as waiting for the server.
    pub(crate) fn into_working(self) -> Working {
        self.working
    }
}
