"""The Celery application that `test_celery.py` starts as a worker."""

import time

from celery import Celery, signals

app = Celery(backend="rpc://")
app.conf.worker_redirect_stdouts = False


@app.task(name="divide")
def divide(dividend, divisor):
    return dividend / divisor


@app.task(name="clock")
def get_time():
    return time.time()


@signals.worker_ready.connect
def report_ready(**_):
    print("ready", flush=True)
