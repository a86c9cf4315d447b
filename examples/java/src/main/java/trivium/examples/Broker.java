package trivium.examples;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;

/** Connecting and publishing, which every example does the same way. */
final class Broker {
    /** The timeout for every blocking call in the examples. */
    static final long TIMEOUT_MS = 10_000;

    private static final String DEFAULT_URI = "amqp://guest:guest@localhost:5672";

    private Broker() {}

    /** Connects to the URI in the first argument, else in {@code AMQP_URI}, else to localhost. */
    static Connection connect(String[] args) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(args.length > 0 ? args[0] : System.getenv().getOrDefault("AMQP_URI", DEFAULT_URI));
        return factory.newConnection();
    }

    /** Opens a channel on which the broker confirms each message, as {@link #publish} needs. */
    static Channel openConfirmChannel(Connection connection) throws Exception {
        Channel channel = connection.createChannel();
        channel.confirmSelect();
        return channel;
    }

    /** Publishes a text, and returns once it is in every queue that it is routed to. */
    static void publish(Channel channel, String exchange, String key, BasicProperties properties, String text)
            throws Exception {
        channel.basicPublish(exchange, key, properties, text.getBytes(UTF_8));
        channel.waitForConfirmsOrDie(TIMEOUT_MS);
    }

    static void publish(Channel channel, String exchange, String key, String text) throws Exception {
        publish(channel, exchange, key, null, text);
    }
}
