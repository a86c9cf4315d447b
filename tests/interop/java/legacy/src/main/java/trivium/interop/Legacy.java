package trivium.interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.ConsumerCancelledException;
import com.rabbitmq.client.MessageProperties;
import com.rabbitmq.client.QueueingConsumer;
import java.util.List;
import java.util.concurrent.TimeoutException;

/** Consumes a queue with a {@link QueueingConsumer}, and prints each delivery. */
public final class Legacy {
    private static final String QUEUE = "legacy";
    private static final int TIMEOUT_MS = 10_000;

    public static void main(String[] args) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(args[0]);
        Connection connection = factory.newConnection();
        try {
            System.out.println("client " + connection.getClientProperties().get("version"));
            Channel channel = connection.createChannel();
            publish(channel);
            consume(channel);
        } finally {
            connection.abort(TIMEOUT_MS);
        }
    }

    private static void publish(Channel channel) throws Exception {
        channel.queueDeclare(QUEUE, true, false, false, null);
        channel.confirmSelect();
        for (String body : List.of("first", "second")) {
            channel.basicPublish("", QUEUE, MessageProperties.PERSISTENT_BASIC, body.getBytes(UTF_8));
        }
        channel.waitForConfirmsOrDie(TIMEOUT_MS);
    }

    private static void consume(Channel channel) throws Exception {
        var consumer = new QueueingConsumer(channel);
        channel.basicQos(1);
        channel.basicConsume(QUEUE, false, consumer);

        channel.basicReject(printNext(consumer), true);
        channel.basicAck(printNext(consumer), false);
        channel.basicAck(printNext(consumer), false);

        channel.queueDelete(QUEUE);
        try {
            printNext(consumer);
        } catch (ConsumerCancelledException expected) {
            System.out.println("cancelled");
        }
    }

    /** Prints the next delivery and returns its tag. */
    private static long printNext(QueueingConsumer consumer) throws Exception {
        var delivery = consumer.nextDelivery(TIMEOUT_MS);
        if (delivery == null) {
            throw new TimeoutException("no delivery within " + TIMEOUT_MS + " ms");
        }
        var envelope = delivery.getEnvelope();
        String body = new String(delivery.getBody(), UTF_8);
        System.out.println(body + " redelivered=" + envelope.isRedeliver());
        return envelope.getDeliveryTag();
    }
}
