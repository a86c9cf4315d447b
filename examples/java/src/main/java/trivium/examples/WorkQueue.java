package trivium.examples;

import static com.rabbitmq.client.MessageProperties.PERSISTENT_TEXT_PLAIN;
import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.DeliverCallback;
import java.io.IOException;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeoutException;

/** Workers share one durable queue, and each job goes to one of them. */
public final class WorkQueue {
    private static final String QUEUE = "examples.photos";
    private static final int JOBS = 6;

    public static void main(String[] args) throws Exception {
        try (Connection connection = Broker.connect(args)) {
            Channel channel = Broker.openConfirmChannel(connection);
            channel.queueDeclare(QUEUE, true, false, false, null);

            var unfinished = new CountDownLatch(JOBS);
            startWorker(connection.createChannel(), "worker 1", unfinished);
            startWorker(connection.createChannel(), "worker 2", unfinished);

            for (int job = 1; job <= JOBS; job++) {
                Broker.publish(channel, "", QUEUE, PERSISTENT_TEXT_PLAIN, "photo-" + job + ".jpg");
            }
            if (!unfinished.await(Broker.TIMEOUT_MS, MILLISECONDS)) {
                throw new TimeoutException(unfinished.getCount() + " jobs were not done");
            }
        }
    }

    private static void startWorker(Channel channel, String name, CountDownLatch unfinished) throws IOException {
        DeliverCallback resize = (tag, job) -> {
            System.out.println(name + " resized " + new String(job.getBody(), UTF_8));
            // The ack comes last: if this worker dies first, another one gets the job.
            channel.basicAck(job.getEnvelope().getDeliveryTag(), false);
            unfinished.countDown();
        };
        // One job at a time, so that none waits behind a slow one while a worker is idle.
        channel.basicQos(1);
        channel.basicConsume(QUEUE, false, resize, tag -> {});
    }
}
