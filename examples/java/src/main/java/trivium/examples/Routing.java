package trivium.examples;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;

/** A direct exchange sends a message to each queue that is bound with exactly its key. */
public final class Routing {
    private static final String EXCHANGE = "examples.packages";

    public static void main(String[] args) throws Exception {
        try (Connection connection = Broker.connect(args)) {
            Channel channel = Broker.openConfirmChannel(connection);
            channel.exchangeDeclare(EXCHANGE, "direct");

            var bicycle = Mailbox.open(channel, "bicycle");
            channel.queueBind(bicycle.queue(), EXCHANGE, "small");

            // A queue may have several keys, and a key several queues.
            var van = Mailbox.open(channel, "van");
            var insurer = Mailbox.open(channel, "insurer");
            channel.queueBind(van.queue(), EXCHANGE, "medium");
            channel.queueBind(van.queue(), EXCHANGE, "large");
            channel.queueBind(insurer.queue(), EXCHANGE, "large");

            Broker.publish(channel, EXCHANGE, "small", "letter");
            Broker.publish(channel, EXCHANGE, "medium", "box");
            Broker.publish(channel, EXCHANGE, "large", "piano");

            bicycle.print();
            van.print();
            insurer.print();
        }
    }
}
