package trivium.examples;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;

/** A fanout exchange gives every subscriber its own copy of each message. */
public final class PublishSubscribe {
    private static final String EXCHANGE = "examples.prices";

    public static void main(String[] args) throws Exception {
        try (Connection connection = Broker.connect(args)) {
            Channel channel = Broker.openConfirmChannel(connection);
            channel.exchangeDeclare(EXCHANGE, "fanout");

            var shop = Mailbox.open(channel, "shop");
            var till = Mailbox.open(channel, "till");
            channel.queueBind(shop.queue(), EXCHANGE, "");
            channel.queueBind(till.queue(), EXCHANGE, "");

            Broker.publish(channel, EXCHANGE, "", "tea costs 4");
            Broker.publish(channel, EXCHANGE, "", "coffee costs 5");

            shop.print();
            till.print();
        }
    }
}
